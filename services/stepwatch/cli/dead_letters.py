"""The `dead-letters` command."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, print_rows, say
from stepwatch.errors import BadInputError, UsageError
from stepwatch.settings import Settings, load

if TYPE_CHECKING:
    from stepwatch.access.connect import Access

commands = Typer()

_SHOWN_BYTES = 200
_SHOWN_REASONS = 20


class Action(StrEnum):
    LIST = "list"
    SHOW = "show"
    REPLAY = "replay"


@commands.command("dead-letters")
def dead_letters(
    action: Annotated[Action, Argument(help="list (the default), show or replay.")] = Action.LIST,
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="From the list.")] = None,
    everything: Annotated[bool, Option("--all", help="Replay every letter.")] = False,
    raw: Annotated[bool, Option("--raw", help="Show the message's own bytes.")] = False,
    limit: Annotated[int, Option(min=1, max=10**9, help="List this many, the newest first.")] = 100,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """List refused messages, show one, or publish them again, as after an upgrade."""
    from stepwatch.access.connect import connect

    if action is Action.SHOW and len(ids or []) != 1:
        raise UsageError("show takes one id")
    if action is Action.REPLAY and bool(ids) == everything:
        raise UsageError("replay takes either ids or --all")
    settings = load(data=data, url=url)
    with connect(settings) as access:
        if action is Action.REPLAY:
            _replay(access, settings, ids or None)
        elif action is Action.SHOW and ids:
            _show(access, ids[0], raw, style)
        else:
            _list(access, limit, style)


def _list(access: "Access", limit: int, style: Format) -> None:
    from stepwatch.consumer.dead_letters import NEWEST_LETTERS

    result = access.query(NEWEST_LETTERS, {"limit": limit})
    count = result.table.num_rows
    if count or style is not Format.TABLE:
        print_result(result, style)
    if count in (0, limit):
        say("There may be more: see --limit." if count else "No dead letters.")


def _show(access: "Access", name: str, raw: bool, style: Format) -> None:
    from stepwatch.consumer.dead_letters import LETTER_BY_ID
    from stepwatch.wire import envelope as wire

    letters = access.query(LETTER_BY_ID, {"id": name}).table.to_pylist()
    if not letters:
        raise BadInputError(f"there is no dead letter {name}")
    content = letters[0]["bytes"]
    if raw:
        sys.stdout.buffer.write(content)
        return
    fields = {"id": name, "received_at": letters[0]["received_at"].isoformat()}
    fields |= {"reason": letters[0]["reason"], "size_bytes": len(content)}
    try:
        envelope = wire.parse(content)
        names = ("job", "run", "worker", "producer_id", "sequence", "part_index", "part_count")
        fields |= {name: getattr(envelope, name) for name in names}
    except BadInputError:
        fields["first_bytes"] = repr(content[:_SHOWN_BYTES])
    if style is Format.TABLE:
        print_rows(["field", "value"], [[key, str(value)] for key, value in fields.items()], style)
    else:
        print_rows(list(fields), [list(fields.values())], style)


def _replay(access: "Access", settings: Settings, ids: list[str] | None) -> None:
    from stepwatch.access.shards import wait_until_stored

    positions, kept = access.replay(ids)
    refused = []
    if positions:
        with wait_until_stored(access, settings, positions) as stored:
            refused = stored.refused
    for reason in [*kept, *refused][:_SHOWN_REASONS]:
        say(f"stepwatch: still refused: {reason}")
    say(f"Stored {len(positions) - len(refused):,}; {len(kept) + len(refused):,} still refused.")
    if kept or refused:
        raise Exit(1)
