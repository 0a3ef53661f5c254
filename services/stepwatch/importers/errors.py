"""Refusals that say nothing against a file, so that a caller may pass it over."""

from stepwatch.errors import BadInputError


class UnknownFormatError(BadInputError):
    """The content is not of a kind that the reader takes."""


class NoStepsError(BadInputError):
    """A sound event file with no traced step and no memory."""


class UnclearTagsError(NoStepsError):
    """Its scalars may be memory, but the user has to say which, or in what unit."""


class ViewerTraceError(BadInputError):
    """The JSON that TensorFlow's profiler derives from an XPlane for its trace viewer."""
