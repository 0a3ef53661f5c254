"""Reads a job's objects without running any of its code.

Everything goes through the built-in types' own methods. `isinstance`, `len`, `getattr` and even
hashing a class could reach an override, so types are compared by `issubclass` and keyed by id.
"""

import ctypes
import gc
import io
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from operator import attrgetter
from time import perf_counter
from types import CellType, FrameType, MemberDescriptorType
from typing import Any

COLLECTIONS = (list, dict, set, deque)
BUFFERS = (bytearray, array, io.BytesIO, io.StringIO)
CONTAINERS = COLLECTIONS + BUFFERS
_WORD = ctypes.sizeof(ctypes.c_void_p)
# Where CPython 3.11 and 3.12 keep a frame's code and its first variable, in words.
_CODE_WORD = {(3, 11): 4, (3, 12): 0}.get(sys.version_info[:2])
_VARIABLES_WORD = 9

_instance_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


class Pacer:
    """Calls `yield_to_job` once for every few milliseconds of work, however often it is called."""

    def __init__(self, yield_to_job: Callable[[], None]) -> None:
        self._yield_to_job = yield_to_job
        self._due = perf_counter() + 0.006

    def __call__(self) -> None:
        if perf_counter() >= self._due:
            self._yield_to_job()
            self._due = perf_counter() + 0.006


def of_class(cls: type, name: str) -> Any:
    """One of `type`'s own attributes, such as `__mro__`, whatever the metaclass says."""
    return type.__dict__[name].__get__(cls)


def module_of(cls: type) -> str:
    with suppress(AttributeError):
        if type(module := of_class(cls, "__module__")) is str:
            return module
    return ""


def subclasses(base: type) -> Iterator[type]:
    seen, pending = set(), [base]
    while pending:
        cls = pending.pop()
        if (key := object.__hash__(cls)) not in seen:
            seen.add(key)
            pending += type.__subclasses__(cls)
            yield cls


def base_of(cls: type, bases: tuple[type, ...] = CONTAINERS) -> Any:
    if issubclass(cls, bases):
        return next(base for base in bases if issubclass(cls, base))
    return None


def _stream_length(stream: Any) -> int:
    try:
        if issubclass(type(stream), io.BytesIO):
            return io.BytesIO.__sizeof__(stream)
        return io.StringIO.tell(stream)
    except ValueError:  # Closed.
        return 0


def length_function(base: Any) -> Callable[[Any], int]:
    """Counts the items of a collection, and the bytes of a buffer."""
    if base is array:
        return array.__sizeof__
    return getattr(base, "__len__", _stream_length)


def length(container: object) -> int:
    return length_function(base_of(type(container)))(container)


def spread(container: Any, newest: int, limit: int, keys: bool = False) -> list[Any]:
    """Up to `limit` items, evenly spread over the last `newest`, newest first.

    A dict gives its values, or its keys. One that changes under us gives nothing.
    """
    base = base_of(type(container), (*COLLECTIONS, tuple, frozenset))
    if base is None or newest <= 0:
        return []
    stride = -(-newest // limit)
    items: Iterable[Any]
    try:
        if type(container) is list and len(container) <= 20_000:
            # Newest first too, and safe on a list that C code has not finished filling.
            return gc.get_referents(container)[:newest:stride]
        if base is list or base is tuple:
            return list(base.__getitem__(container, slice(-1, -newest - 1, -stride)))
        if base is dict:
            items = reversed(dict.keys(container) if keys else dict.values(container))
        else:
            items = deque.__reversed__(container) if base is deque else base.__iter__(container)
        # These can only be stepped through, which holds the GIL.
        newest = min(newest, 500_000)
        return list(islice(items, 0, newest, -(-newest // limit)))
    except RuntimeError:
        return []


def instance_dict(instance: object) -> dict[Any, Any]:
    if of_class(type(instance), "__dictoffset__"):
        with suppress(AttributeError):
            if type(found := _instance_dict(ctypes.py_object(instance), None)) is dict:
                return found
    return {}


def named_items(namespace: Any) -> list[tuple[str, Any]]:
    try:
        items = list(islice(namespace.items(), 5000))
    except RuntimeError:
        return []
    return [item for item in items if type(item[0]) is str and item[0].isidentifier()]


def attributes(instance: object) -> list[tuple[str, Any]]:
    found = named_items(instance_dict(instance))
    for cls in of_class(type(instance), "__mro__"):
        if "__slots__" in (namespace := of_class(cls, "__dict__")):
            for name, slot in named_items(namespace):
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):
                        found.append((name, slot.__get__(instance)))
    # A PyTorch module keeps some of its attributes here.
    buffers = instance_dict(instance).get("_buffers")
    return named_items(buffers) + found if type(buffers) is dict else found


def is_cache_link(value: object) -> bool:
    cls = type(value)
    name = module_of(cls), of_class(cls, "__name__")
    return name == ("functools", "_lru_list_elem") and of_class(cls, "__basicsize__") == 7 * _WORD


def cache_entry(link: object) -> list[Any]:
    """The result in one link of a bounded `lru_cache`, which the collector does not see."""
    if not is_cache_link(link):
        return []
    with suppress(ValueError):
        return [ctypes.py_object.from_address(id(link) + 6 * _WORD).value]
    return []


@cache
def _word_reader(word: int, kind: Any) -> Callable[[FrameType], Any]:
    class Data(ctypes.Structure):
        _fields_ = (("before", ctypes.c_void_p * word), ("value", kind))

    class Header(ctypes.Structure):
        _fields_ = (("before", ctypes.c_void_p * 3), ("data", ctypes.POINTER(Data)))

    # One C call follows both pointers, so the frame cannot return and move in between.
    follow = attrgetter("data.contents.value")
    return lambda frame: follow(Header.from_address(id(frame)))


def variables(frame: FrameType, only: Iterable[str] | None = None) -> list[tuple[str, Any]]:
    """A function's variables, also while it runs on another thread.

    Before Python 3.13, `f_locals` leaves a copy on the frame, which keeps every value alive and
    which a tracer writes back. So they are read from the frame's memory, if its layout is known.
    """
    code = frame.f_code
    if not code.co_flags & 1:  # A module or a class body.
        return []
    cells = code.co_cellvars + code.co_freevars
    names = list(dict.fromkeys(code.co_varnames + cells))
    wanted = names if only is None else [name for name in only if name in names]
    if sys.version_info >= (3, 13):
        return [item for item in named_items(frame.f_locals) if item[0] in wanted]
    if _CODE_WORD is None or _WORD != 8 or hasattr(sys, "getobjects"):
        return []
    if _word_reader(_CODE_WORD, ctypes.c_void_p)(frame) != id(code):
        return []
    found = []
    for name in wanted[:200]:
        with suppress(ValueError):  # Not bound.
            value = _word_reader(_VARIABLES_WORD + names.index(name), ctypes.py_object)(frame)
            is_cell = name in cells and type(value) is CellType
            found.append((name, value.cell_contents if is_cell else value))
    return found


def running_frames() -> Iterator[FrameType]:
    """Every thread's, outermost first. A frame that is kept keeps its variables after it ends."""
    for thread in list(sys._current_frames()):
        stack, frame = [], sys._current_frames().get(thread)
        while frame is not None:
            stack.append(frame)
            frame = frame.f_back
        while stack:
            yield stack.pop()
