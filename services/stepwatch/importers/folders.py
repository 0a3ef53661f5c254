"""Many files in one import: their order, and which of them are no fault of anyone's."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.importers.content import open_content
from stepwatch.importers.errors import (
    NoStepsError,
    UnclearTagsError,
    UnknownFormatError,
    ViewerTraceError,
)
from stepwatch.importers.files import Piece, read_file
from stepwatch.importers.traces.chrome_json import is_chrome_trace
from stepwatch.importers.traces.placement import (
    Labels,
    folder_of,
    is_named_as_events,
    is_profiler_output,
    log_folder,
    xplanes_beside,
)

# Not even opened: weights run to gigabytes, and other protobufs can look like a trace cut short.
_NEVER_A_TRACE = re.compile(
    r"(?:\.(?:ckpt|index|meta|data-[0-9]+-of-[0-9]+|h5|hdf5|keras|pt|pth|safetensors)"
    r"|(?:^|[._])(?:graph|saved_model|keras_metadata|hlo_proto)\.pb(?:txt)?"
    r"|\.(?:overview_page|input_pipeline|kernel_stats|tensorflow_stats|op_stats)\.pb)$"
)
_MEANT_AS_A_TRACE = re.compile(r"tfevents|trace\.json|xplane|timeline.*\.json|run_?meta")


def list_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once, in natural order. Hidden files inside folders are passed over."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        inside = (
            file
            for file in path.rglob("*")
            if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
        )
        files += sorted(inside, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), str(f)))
    return list(dict.fromkeys(files))


class Selection:
    """The files under the paths that a user gave. Read them in the order of `files`.

    A TensorBoard log holds much besides traces. Such files, unless named outright, are gathered in
    `without_steps` and `passed_over`. Any other refusal is raised.
    """

    def __init__(self, paths: list[Path], labels: Labels) -> None:
        # A timeline is a poorer copy of a step's StepStats, so those have to be seen first.
        self.files = sorted(list_files(paths), key=_is_chrome_trace)
        self.without_steps: list[Path] = []
        self.passed_over: list[Path] = []
        self._labels = labels
        self._named = set(paths)
        self._logs = {
            log_folder(file)[0]
            for file in self.files
            if is_named_as_events(file) or is_profiler_output(file)
        }
        self._measured: set[tuple[str, int]] = set()

    def read(self, path: Path, note: Callable[[str], None]) -> Iterator[Piece]:
        is_named, folder = path in self._named, folder_of(path)
        in_log = not is_named and not self._logs.isdisjoint([folder, *folder.parents])
        if in_log and _NEVER_A_TRACE.search(path.name) and not is_named_as_events(path):
            self.passed_over.append(path)
            return
        try:
            yield from read_file(path, self._labels, note, self._measured)
        except NoStepsError as error:
            if is_named:
                raise
            if isinstance(error, UnclearTagsError):
                note(str(error))
            self.without_steps.append(path)
        except ViewerTraceError:
            if is_named or not xplanes_beside(path):
                raise
            self.passed_over.append(path)
        except UnknownFormatError:
            if not in_log or _MEANT_AS_A_TRACE.search(path.name):
                raise
            self.passed_over.append(path)


def _is_chrome_trace(path: Path) -> bool:
    # A pipe can be read only once.
    try:
        if not path.is_file():
            return False
        with open_content(path) as content:
            return is_chrome_trace(content.head)
    except (BadInputError, OSError):
        return False
