"""The `run` command, as help and the reference show it. The slim client has it too."""

from typing import Annotated

from typer import Argument, Option, Typer

from stepwatch.client.supervise.command import HELP, SUMMARY, start

commands = Typer()


@commands.command(help=SUMMARY)
def run(
    command: Annotated[list[str], Argument(help=HELP["command"])],
    job: Annotated[str | None, Option("--job", metavar="JOB", help=HELP["job"])] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help=HELP["run"])] = None,
    tag: Annotated[list[str] | None, Option("--tag", metavar="KEY=VALUE", help=HELP["tag"])] = None,
    url: Annotated[str | None, Option("--url", metavar="URL", help=HELP["url"])] = None,
) -> None:
    given = [("job", job), ("run", run), ("url", url), *(("tag", pair) for pair in tag or ())]
    start([*(f"--{name}={value}" for name, value in given if value), "--", *command])
