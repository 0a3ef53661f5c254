"""The `watch` command."""

import json
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option, Typer

from stepwatch.cli.options import Format, Output
from stepwatch.cli.output import print_rows, say
from stepwatch.errors import BadInputError, DeniedError, UnavailableError, UsageError
from stepwatch.settings import load
from stepwatch.wire import rpc
from stepwatch.wire.v1.debug_pb2 import WatchedTensor
from stepwatch.wire.v1.tfdbg_pb2 import EventReply
from stepwatch.wire.v1.watch_pb2 import WatchList, WatchRequest

_SHOWN = (
    "step",
    "dtype",
    "nan_count",
    "inf_count",
    "min",
    "max",
    "mean",
    "numbers",
    "texts",
    "note",
)


class State(StrEnum):
    DISABLED = "DISABLED"
    READ_ONLY = "READ_ONLY"
    READ_WRITE = "READ_WRITE"


commands = Typer()


@commands.command()
def watch(
    pattern: Annotated[str, Argument(help="A glob on the node, or on node:slot:DebugOp.")] = "",
    job: Annotated[str, Option(help="Only this job's. Needed with --set.")] = "",
    run: Annotated[str, Option(help="Only this run's.")] = "",
    worker: Annotated[str, Option(help="Only this worker's.")] = "",
    state: Annotated[
        State | None,
        Option("--set", case_sensitive=False, help="DISABLED, READ_ONLY, or READ_WRITE to hold."),
    ] = None,
    hold_seconds: Annotated[float, Option(min=0, help="How long one hold may last.")] = 0,
    release: Annotated[bool, Option("--release", help="Let a held job go on.")] = False,
    override: Annotated[
        str | None, Option(help="With --release: JSON numbers to send. TensorFlow ignores them.")
    ] = None,
    grpc: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The gateway that the run talks to.")
    ] = None,
    style: Output = Format.TABLE,
) -> None:
    """List a debugged job's gated watches, turn them on or off, and release breakpoints."""
    if state and not (job and pattern):
        raise UsageError("--set needs a pattern and --job")
    if override is not None and not release:
        raise UsageError("--override goes with --release")
    request = WatchRequest(
        job=job,
        run=run,
        worker=worker,
        pattern=pattern,
        set_state=state and state.value,
        hold_seconds=hold_seconds,
        release=release,
        override=_numbers(override),
    )
    settings = load(grpc=grpc)
    watches = _call(settings.grpc, settings.command_token(), request).watches
    if style is Format.TABLE and not watches:
        say("No gated watches. They appear when a job first runs a graph that has some.")
        return
    states = EventReply.DebugOpStateChange.State
    rows = [
        [
            w.job,
            w.run,
            w.worker,
            w.key,
            states.Name(w.state),
            _held(w.held) if w.held.node else None,
        ]
        for w in watches
    ]
    print_rows(["job", "run", "worker", "watch", "state", "held"], rows, style)


def _numbers(text: str | None) -> list[float]:
    def flat(value: Any) -> list[float]:
        return (
            [n for item in value for n in flat(item)] if isinstance(value, list) else [value + 0.0]
        )

    try:
        return [] if text is None else flat(json.loads(text))
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError("--override must be a number, or a JSON list of numbers") from error


def _held(tensor: WatchedTensor) -> dict[str, Any]:
    from stepwatch.store.render import plain

    fields = {
        f.name: list(v) if f.name in ("numbers", "texts") else v for f, v in tensor.ListFields()
    }
    shown = {name: plain(fields[name]) for name in _SHOWN if name in fields}
    return {"shape": list(tensor.shape.sizes), **shown}


def _call(address: str, token: str | None, request: WatchRequest) -> WatchList:
    rpc.quiet_grpc()
    import grpc

    with grpc.insecure_channel(address, rpc.ANY_SIZE) as channel:
        control = channel.unary_unary(f"/{rpc.WATCHES}/Control")
        try:
            return WatchList.FromString(
                control(request.SerializeToString(), timeout=30, metadata=rpc.credentials(token))
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise BadInputError(error.details()) from error
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                raise DeniedError(f"{address} refused: {error.details()}") from error
            raise UnavailableError(
                f"cannot reach a gateway's tfdbg port at {address} ({error.code().name})"
            ) from error
