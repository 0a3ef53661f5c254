"""The `import` command."""

import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from stepwatch.cli.options import Data, Kafka, Url
from stepwatch.cli.output import say
from stepwatch.client.delivery.retry import with_retries
from stepwatch.errors import BadInputError, BusyError, UsageError
from stepwatch.importers.files import Piece
from stepwatch.importers.folders import Selection
from stepwatch.importers.tables.options import TableLabels, parse_choices, parse_pattern, parse_size
from stepwatch.settings import load
from stepwatch.topics.contract import Position, Publisher
from stepwatch.topics.transport import Transport
from stepwatch.wire.envelope import Sealer, check_name
from stepwatch.wire.phase import parse_phase

_NAMES_SHOWN = 3

commands = Typer()


@commands.command("import")
def import_files(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files or folders.")],
    job: Annotated[str, Option(help="The job that they belong to.")],
    run: Annotated[
        str | None, Option(help="The run. By default, a trace's folder or a table's name.")
    ] = None,
    worker: Annotated[str | None, Option(help="The worker. By default, the rank or 0.")] = None,
    phase: Annotated[str | None, Option(help="train (the default) or infer.")] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE=NAME",
            help="What a table's column holds, by its name or number, as in memory=used:MiB.",
        ),
    ] = None,
    pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="Read a log's lines that match. Groups are named by role."),
    ] = None,
    limit: Annotated[
        str | None, Option(metavar="SIZE", help="The limit of a table's memory, such as 80GiB.")
    ] = None,
    allocator: Annotated[
        str | None, Option(help="Whose memory a table has, such as cuda:0. By default, host.")
    ] = None,
    gpus: Annotated[
        int | None,
        Option(min=1, max=1024, help="How many GPUs take turns in rows that do not name one."),
    ] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Only publish.")] = False,
    data: Data = None,
    url: Url = None,
    kafka: Kafka = None,
) -> None:
    """Publish traces, snapshots, tables, logs and operations; return once they are stored."""
    from stepwatch.access.connect import connect
    from stepwatch.access.shards import prefer_shard, wait_until_stored
    from stepwatch.cli.import_summary import read_alerts, summarize, warn_of_deletion
    from stepwatch.cli.import_tally import Tally

    settings = load(data=data, url=url, kafka=kafka)
    places = {"--data": data, "--url": url, "--kafka": kafka}
    try:
        names = {"job": job, "run": run, "worker": worker, "allocator": allocator}
        for what, name in names.items():
            if name is not None:
                check_name(what, name)
        labels = TableLabels(
            job,
            run,
            worker,
            phase=None if phase is None else parse_phase(phase),
            columns=parse_choices(column or ()),
            pattern=None if pattern is None else parse_pattern(pattern),
            limit_bytes=None if limit is None else parse_size(limit),
            allocator=allocator,
            gpus=gpus,
            destination=tuple(f"{flag}={value}" for flag, value in places.items() if value),
        )
    except BadInputError as error:
        raise UsageError(str(error)) from error
    selection = Selection(paths, labels)
    if not selection.files:
        raise BadInputError(f"there are no files in {', '.join(map(str, paths))}")
    tally = Tally(None if no_wait else settings.alerts)
    with ExitStack() as stack:
        if settings.kafka is None:
            access = stack.enter_context(connect(settings))
            publisher = access.publisher()
        else:
            publisher = Transport.of(settings).publisher()
            access = None
        with closing(publisher):
            positions, failures = _publish(selection, publisher, tally.add)
        tally.flush()
        refused: list[str] = []
        alerts, deletion_days = None, {}
        if positions and not no_wait:
            access = access or stack.enter_context(connect(prefer_shard(settings, positions[0])))
            with wait_until_stored(access, settings, positions, tally.runs) as (refused, holders):
                alerts = read_alerts(holders, tally)
                deletion_days = dict(holders[0].deletion_days())
    for reason in refused:
        say(f"stepwatch: a step went to dead_letters: {reason}")
    _list("No step stats in {} event file(s)", selection.without_steps)
    _list("Passed over {} other file(s) of a TensorBoard log", selection.passed_over)
    if positions:
        wanted = len(selection.files) - len(selection.without_steps) - len(selection.passed_over)
        say(f"{'Published' if no_wait else 'Imported'} {wanted - failures} of {wanted} file(s).")
        for line in (*summarize(tally, alerts), *warn_of_deletion(tally, deletion_days)):
            say(line)
    elif not failures:
        raise BadInputError(f"there are no steps in {', '.join(map(str, paths))}")
    if failures or refused:
        raise Exit(1)


def _list(heading: str, files: list[Path]) -> None:
    if files:
        names = ", ".join(file.name for file in files[:_NAMES_SHOWN])
        more = f" and {len(files) - _NAMES_SHOWN} more" if files[_NAMES_SHOWN:] else ""
        say(f"{heading.format(len(files))}: {names}{more}.")


def _tell(path: Path, message: str) -> None:
    say(f"stepwatch: {path}: {message}")


def _tell_of_wait(error: BusyError) -> None:
    say(f"stepwatch: {error}; waiting")


def _publish(
    selection: Selection, publisher: Publisher, count: Callable[[Piece], None]
) -> tuple[list[Position], int]:
    """A bad file is named and counted, and the others go on."""
    from rich.console import Console
    from rich.progress import track

    # A long table is millions of live objects, which the default would scan again and again.
    gc.set_threshold(200_000)
    sealer = Sealer()
    positions: list[Position] = []
    failures = 0
    console = Console(stderr=True)
    for path in track(
        selection.files,
        "Importing",
        console=console,
        transient=True,
        disable=not sys.stderr.isatty(),
    ):
        try:
            for piece in selection.read(path, partial(_tell, path)):
                envelope = sealer.seal(piece.origin, piece.topic, piece.payload)
                positions += with_retries(partial(publisher.publish, [envelope]), _tell_of_wait)
                count(piece)
        except BadInputError as error:
            _tell(path, str(error))
            failures += 1
    return positions, failures
