"""The `stepwatch` program, and how an error ends a command."""

import sys

from stepwatch.errors import StepwatchError, UsageError


def main() -> None:
    # `run` stands in front of a job, so it does not wait for typer and the other commands.
    if sys.argv[1:2] == ["run"]:
        from stepwatch.client.supervise.command import start

        start(sys.argv[2:])

    from stepwatch.cli.app import app
    from stepwatch.cli.output import say

    try:
        app(prog_name="stepwatch")
    except StepwatchError as error:
        say(f"stepwatch: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
