"""`stepwatch status`: the metrics, for a person or a script."""

from datetime import UTC, datetime

from typer import Exit, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.settings import load
from stepwatch.terminal import Figure
from stepwatch.units import format_bytes, format_ms, format_seconds

commands = Typer()


@commands.command()
def status(style: Output = Format.TABLE, data: Data = None, url: Url = None) -> None:
    """Say how Stepwatch itself is doing. Exits 1 if something is wrong, or nothing is running."""
    from stepwatch.access.connect import connect
    from stepwatch.web.api.metrics import METRICS, list_readings
    from stepwatch.web.api.status import find_problems

    with connect(load(data=data, url=url)) as access:
        found = access.status()
    readings = list_readings(found)
    if style is Format.TABLE:
        print_rows(
            ["figure", "of", "value"],
            (
                [_title(r.name), ", ".join(r.labels), Figure(_in_units(r.name, r.value or 0))]
                for r in readings
                if r.value or r.name != "alerts"
            ),
            style,
        )
    else:
        print_rows(
            ["metric", "labels", "value"],
            (
                [
                    f"stepwatch_{r.name}",
                    dict(zip(METRICS[r.name][1:], r.labels, strict=True)),
                    r.value,
                ]
                for r in readings
            ),
            style,
        )
    problems = list(find_problems(found))
    for problem in problems:
        say(f"Problem: {problem}")
    if problems:
        raise Exit(1)
    say("Stepwatch is working.")


def _title(name: str) -> str:
    for unit in ("_seconds", "_timestamp", "_bytes", "_total"):
        name = name.removesuffix(unit)
    return name.replace("_", " ")


def _in_units(name: str, value: float) -> str:
    if name.endswith("_timestamp_seconds"):
        return f"{datetime.fromtimestamp(value, UTC):%Y-%m-%d %H:%M:%S} UTC"
    if name.endswith("_seconds"):
        return format_ms(value * 1000) if 0 < value < 120 else format_seconds(value)
    if name.endswith("_bytes"):
        return format_bytes(value)
    if name.endswith("_ratio"):
        return f"{value:.0%}"
    if name.endswith(("_up", "_failing", "_waiting")):
        return "yes" if value else "no"
    return f"{value:,}"
