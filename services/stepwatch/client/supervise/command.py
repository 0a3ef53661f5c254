"""The command line of `stepwatch run`, which is all that the slim client's `stepwatch` has."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from stepwatch.client.options import read_options

SUMMARY = "Run a command, and watch it with no edit."
HELP = {
    "job": "The job's name. By default, the script's.",
    "run": "The run's name. By default, the launcher's, or the time.",
    "tag": "A tag for every worker, as KEY=VALUE. It may be repeated.",
    "url": "The server to report to.",
    "command": "The command and its arguments, after `--`.",
}


def main() -> NoReturn:
    """The slim client's."""
    others = "the commands other than `run` are in the full package, stepwatch"
    parser = argparse.ArgumentParser("stepwatch", epilog=f"{others.capitalize()}.")
    parser.add_argument("command", metavar="run", help=SUMMARY)
    if parser.parse_args(sys.argv[1:2]).command != "run":
        parser.error(others)
    start(sys.argv[2:])


def start(arguments: Sequence[str]) -> NoReturn:
    """Ends this process as the command ended."""
    parser = argparse.ArgumentParser(
        "stepwatch run",
        usage="%(prog)s [--job JOB] [--run RUN] [--tag KEY=VALUE] [--url URL] -- COMMAND...",
        description=SUMMARY,
        allow_abbrev=False,
    )
    for name in ("job", "run", "url"):
        parser.add_argument(f"--{name}", help=HELP[name])
    parser.add_argument(
        "--tag", type=_split_tag, action="append", metavar="KEY=VALUE", help=HELP["tag"]
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=HELP["command"])
    given = parser.parse_args(arguments)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("give a command, as in `stepwatch run -- python train.py`")
    if os.name != "posix":
        parser.error("it needs Linux or macOS; call `stepwatch.init` in the program instead")
    for name in ("job", "run", "url"):
        if value := getattr(given, name):
            os.environ[f"STEPWATCH_{name.upper()}"] = value
    if given.url:
        # Among variables, Kafka would come first.
        os.environ.pop("STEPWATCH_KAFKA", None)
    if given.tag:
        os.environ["STEPWATCH_TAGS"] = json.dumps({**read_options().tags, **dict(given.tag)})

    # These need POSIX.
    from stepwatch.client.supervise.signals import exit_like
    from stepwatch.client.supervise.supervisor import supervise

    exit_like(supervise(command))


def _split_tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value
