"""The rules' state, kept beside the store. It is a cache: without it a restart is only slower."""

import array
import hashlib
import io
import logging
import pickle
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.alert_settings import AlertSettings, Rules
from stepwatch.alerts.contract import Alert, RuleState, Worker
from stepwatch.store.database import first_line

log = logging.getLogger(__name__)

FILE_NAME = "alerts.cache"

# A piece's length and checksum. An empty piece ends the file, so that a cut one is noticed.
_FRAME = struct.Struct("<QI")
_STATE_MODULES = (
    "stepwatch.alerts.contract",
    "stepwatch.alerts.growth.",
    "stepwatch.alerts.rules.",
    "stepwatch.alerts.timing.",
)
_ENTRIES_IN_A_PIECE = 500


class Saved(NamedTuple):
    """The rules' state, and the alerts that were open, once they had seen `batch`."""

    batch: int
    followed: dict[Worker, float]
    """When each was last heard from."""
    alerts: list[Alert]
    states: dict[str, RuleState]

    def split(self) -> Iterator[object]:
        yield self.batch, self.followed, self.alerts
        for rule, state in self.states.items():
            entries = iter(state.items())
            while piece := dict(islice(entries, _ENTRIES_IN_A_PIECE)):
                yield rule, piece

    @classmethod
    def join(cls, pieces: list[Any]) -> "Saved | None":
        if not pieces:
            return None
        batch, followed, alerts = pieces[0]
        states: dict[str, RuleState] = {}
        for rule, piece in pieces[1:]:
            states.setdefault(rule, {}).update(piece)
        return cls(batch, followed, alerts, states)


class StateFile:
    """Only the same code, with the same rules, on the same store, reads what it wrote."""

    def __init__(self, folder: Path, settings: AlertSettings, store_id: str) -> None:
        self._path = folder / FILE_NAME
        rules = settings.model_dump_json(include={*Rules.model_fields, "jobs"})
        self._key = hashlib.sha256(repr((code_digest(), rules, store_id)).encode()).digest()

    def write(self, pieces: Iterable[object]) -> None:
        """One piece is in memory at a time. A failure is logged, and leaves the earlier file.

        Nothing is synced: what a power cut tears fails its checksum.
        """
        draft = self._path.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                file.write(self._key)
                for piece in pieces:
                    _write_frame(file, _pack(piece))
                _write_frame(file, b"")
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot save %s, so a restart will be slower: %s", self._path, error)
            with suppress(OSError):
                draft.unlink()

    def read(self) -> list[Any]:
        """Every piece, or none. An unusable file is removed: alerts now move on without it."""
        try:
            with self._path.open("rb") as file:
                if file.read(len(self._key)) == self._key:
                    frames = _read_frames(file, self._path.stat().st_size)
                    return [_StateUnpickler(io.BytesIO(frame)).load() for frame in frames]
            log.info("%s is from other code, settings or data, and is dropped", self._path)
        except FileNotFoundError:
            return []
        except Exception as error:  # Unpickling has no fixed set of errors.
            log.warning("%s is damaged, and is dropped: %s", self._path, first_line(error))
        self.remove()
        return []

    def is_ours(self) -> bool:
        """Whether there is a file from this code, these rules and this store."""
        with suppress(OSError), self._path.open("rb") as file:
            return file.read(len(self._key)) == self._key
        return False

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


@cache
def code_digest() -> str:
    """As of its first call, since an upgrade can replace the files under a running process."""
    digest = hashlib.sha256(f"{sys.version_info[:2]} {np.__version__}".encode())
    package = Path(__file__).parent
    for path in (*sorted(package.rglob("*.py")), package.parent / "alert_settings.py"):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _write_frame(file: BinaryIO, content: bytes) -> None:
    file.write(_FRAME.pack(len(content), zlib.crc32(content)))
    file.write(content)


def _read_frames(file: BinaryIO, file_bytes: int) -> Iterator[bytes]:
    while True:
        length, checksum = _FRAME.unpack(file.read(_FRAME.size))
        content = file.read(min(length, file_bytes))
        if len(content) != length or zlib.crc32(content) != checksum:
            raise pickle.UnpicklingError("a checksum is wrong")
        if not content:
            return
        yield content


# NumPy's own way to unpickle can fill an array with pointers. `frombuffer` refuses to.
def _array(dtype: str, shape: tuple[int, ...], content: bytes) -> NDArray[Any]:
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _scalar(dtype: str, content: bytes) -> object:
    return np.frombuffer(content, dtype)[0]


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text)


_REDUCERS: dict[type, Any] = {
    datetime: lambda at: (_time, (at.isoformat(),)),
    np.ndarray: lambda a: (_array, (a.dtype.str, a.shape, a.tobytes())),
    array.array: lambda a: (array.array, (a.typecode, a.tobytes())),
    **dict.fromkeys(np.sctypeDict.values(), lambda n: (_scalar, (n.dtype.str, n.tobytes()))),
}
_BUILDERS = {
    (maker.__module__, maker.__name__): maker for maker in (_array, _scalar, _time, array.array)
}


def _pack(piece: object) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(piece)
    return buffer.getvalue()


class _StateUnpickler(pickle.Unpickler):
    """Builds arrays and the rules' own classes, none of which has effects. It imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _BUILDERS:
            return _BUILDERS[module, name]
        if module.startswith(_STATE_MODULES) and module in sys.modules:
            found = vars(sys.modules[module]).get(name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of the rules' state")
