"""Failures that a user can act on. Any other exception is a fault in Stepwatch."""


class StepwatchError(Exception):
    """Its message is one line that names the cause."""


class BadInputError(StepwatchError, ValueError):
    """A file, message or query was refused. Trying it again will not help."""


class UnavailableError(StepwatchError):
    """A broker, server or disk did not answer. Trying again may help."""


class UsageError(StepwatchError):
    """A flag or a setting is wrong."""
