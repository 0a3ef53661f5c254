"""A TensorBoard event file into its traced steps, and then its readings of memory."""

from collections.abc import Callable, Iterator
from tempfile import SpooledTemporaryFile

from stepwatch.importers.content import Content
from stepwatch.importers.errors import NoStepsError, UnclearTagsError
from stepwatch.importers.traces.event_file import DamagedError, LoggedStep, read_event_file
from stepwatch.importers.traces.placement import Placement
from stepwatch.importers.traces.scalars import Scalars
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.payload_pb2 import Payload

_SPOOL_MEMORY_BYTES = 16 << 20


def read_logged(
    content: Content, place: Placement, note: Callable[[str], None]
) -> Iterator[LoggedStep | tuple[Origin, Payload]]:
    """Damage is raised last, once everything sound has been given."""
    has_traces = has_memory = False
    damage: DamagedError | None = None
    with SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as spool:
        scalars = Scalars(spool)
        try:
            for item in read_event_file(content, note):
                if isinstance(item, LoggedStep):
                    has_traces = True
                    yield item
                else:
                    scalars.add(item)
        except DamagedError as error:
            damage = error
        try:
            for memory in scalars.read(place):
                has_memory = True
                yield memory
        except UnclearTagsError as error:
            if not (has_traces or damage):
                raise
            note(str(error))
    if damage:
        kept = "; the sound steps were kept" if has_traces or has_memory else ""
        raise DamagedError(f"{damage}{kept}")
    if not (has_traces or has_memory):
        raise NoStepsError(
            "the event file holds no step stats (add_run_metadata writes them), "
            "and no scalars of memory in use"
        )
