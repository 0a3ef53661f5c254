"""The run, worker, phase and step of a trace, from its path, where nothing better says."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.wire.envelope import Origin
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Phase

XPLANE_SUFFIX = ".xplane.pb"
_RANK = re.compile(r"(?<![a-z])(?:rank|worker)[-_]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
# The year 2001 in seconds. Profilers end their file names with the time.
_SMALLEST_TIMESTAMP = 10**9


@dataclass(frozen=True)
class Labels:
    """What the user said of the files."""

    job: str
    run: str | None = None
    worker: str | None = None
    phase: Phase | None = None


@dataclass(frozen=True)
class Placement:
    path: Path
    labels: Labels
    run_folder: Path
    phase: Phase

    @classmethod
    def of(cls, path: Path, labels: Labels) -> Placement:
        place = cls(path, labels, folder_of(path), labels.phase or PHASE_TRAIN)
        return place.in_log() if is_profiler_output(path) else place

    @property
    def is_named_as_events(self) -> bool:
        return is_named_as_events(self.path)

    def in_log(self) -> Placement:
        """As a file of a TensorBoard log, where `train/` and `validation/` are one run's phases."""
        folder, phase = log_folder(self.path)
        return replace(self, run_folder=folder, phase=self.labels.phase or phase or PHASE_TRAIN)

    def origin(self, worker: str = "0") -> Origin:
        run = self.labels.run or self.run_folder.name or "import"
        return Origin(self.labels.job, run, self.labels.worker or worker)

    def profile_origin(self, rank: int | None) -> Origin:
        """The worker is the rank, or the host where one recording has an XPlane for each."""
        if rank is not None:
            return self.origin(str(rank))
        if is_profiler_output(self.path) and len(xplanes_beside(self.path)) > 1:
            return self.origin(self.path.name.removesuffix(XPLANE_SUFFIX) or "0")
        in_name = _RANK.search(self.path.name)
        return self.origin(str(int(in_name[1])) if in_name else "0")

    def profile_number(self) -> int | None:
        """The last number in the name, unless it is a rank, a time, or part of a host's name."""
        if is_profiler_output(self.path):
            return None
        number = _last_number(_RANK.sub("", self.path.name))
        return number if number is not None and number < _SMALLEST_TIMESTAMP else None

    def saved_at_micros(self) -> int:
        return max(min(self.path.stat().st_mtime_ns, time.time_ns()) // 1000, 1)


def folder_of(path: Path) -> Path:
    return path.absolute().parent.resolve()


def is_named_as_events(path: Path) -> bool:
    return "tfevents" in path.name


def is_profiler_output(path: Path) -> bool:
    """Whether it lies in `plugins/profile/<date>/`."""
    return folder_of(path).parts[-3:-1] == ("plugins", "profile")


def xplanes_beside(path: Path) -> list[Path]:
    return list(path.parent.glob(f"*{XPLANE_SUFFIX}"))


def log_folder(path: Path) -> tuple[Path, Phase | None]:
    """The run's folder for a file of a TensorBoard log, and the phase that a subfolder names."""
    folder = folder_of(path).parents[2] if is_profiler_output(path) else folder_of(path)
    with suppress(BadInputError):
        return folder.parent, parse_phase(folder.name)
    return folder, None


def number_in_name(path: Path) -> int | None:
    return _last_number(path.name)


def _last_number(name: str) -> int | None:
    numbers = re.findall(r"[0-9]+", name)
    return int(numbers[-1]) if numbers and int(numbers[-1]) < 1 << 63 else None
