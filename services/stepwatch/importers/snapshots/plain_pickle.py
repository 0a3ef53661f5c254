"""Pickles of plain data, read with no way to import or call anything.

`pickle.Unpickler` is unsafe even when it refuses globals: it allocates whatever a memo index or a
length claims, and hashing a deeply nested key overflows the C stack.
"""

import pickle
import struct
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import UnknownFormatError

_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# The opcodes that a number follows: a value, a length or a memo index.
_ARGUMENTS = {
    opcode: struct.Struct(layout)
    for layout, opcodes in {
        "B": (pickle.PROTO, pickle.BINGET, pickle.BINPUT, pickle.BININT1, pickle.LONG1),
        "<B": (pickle.SHORT_BINUNICODE, pickle.SHORT_BINBYTES),
        "<H": (pickle.BININT2,),
        "<i": (pickle.BININT,),
        "<I": (pickle.LONG_BINGET, pickle.LONG_BINPUT, pickle.BINUNICODE, pickle.BINBYTES),
        "<Q": (pickle.FRAME,),
        ">d": (pickle.BINFLOAT,),
    }.items()
    for opcode in opcodes
}
_GETS = {pickle.BINGET, pickle.LONG_BINGET}
_PUTS = {pickle.BINPUT, pickle.LONG_BINPUT}
_NUMBERS = {pickle.BININT, pickle.BININT1, pickle.BININT2, pickle.BINFLOAT}
_TEXTS = {pickle.SHORT_BINUNICODE, pickle.BINUNICODE}
_SIZED = {*_TEXTS, pickle.LONG1, pickle.SHORT_BINBYTES, pickle.BINBYTES}
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_GLOBALS = {pickle.GLOBAL, pickle.STACK_GLOBAL, pickle.INST, pickle.EXT1, pickle.EXT2, pickle.EXT4}
_PERSISTENT_IDS = {pickle.PERSID, pickle.BINPERSID}


def is_pickle(head: bytes) -> bool:
    return head.startswith(_PROTOCOLS)


def load_plain(data: bytes, max_objects: int) -> object:
    """Raises `UnknownFormatError` for what is not plain data, and `BadInputError` for damage.

    The result may be cyclic, deep or heavily shared, so never print, hash or compare it whole.
    """
    try:
        return _Reader(max_objects).read(data)
    except BadInputError:
        raise
    except struct.error as error:
        raise BadInputError("the pickle is cut short") from error
    except (IndexError, ValueError) as error:
        raise BadInputError("the pickle is damaged") from error


class _Reader:
    def __init__(self, max_objects: int) -> None:
        self._max_objects, self._objects = max_objects, 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        # Equal strings become one object, so that comparing long ones costs nothing.
        self._texts: dict[str, str] = {}

    def read(self, data: bytes) -> object:
        stack, memo, place = self._stack, self._memo, 0
        argument: Any = None
        while (opcode := data[place : place + 1]) != pickle.STOP:
            place += 1
            if layout := _ARGUMENTS.get(opcode):
                [argument] = layout.unpack_from(data, place)
                place += layout.size
            if opcode in _GETS:
                stack.append(memo[argument])
            elif opcode in _NUMBERS:
                stack.append(argument)
            elif opcode == pickle.MEMOIZE or (opcode in _PUTS and argument == len(memo)):
                memo.append(stack[-1])
            elif opcode in _SIZED:
                self._push(self._decode(opcode, data[place : place + argument], argument))
                place += argument
            elif opcode not in (pickle.PROTO, pickle.FRAME):
                self._build(opcode)
        [result] = stack
        return result

    def _decode(self, opcode: bytes, content: bytes, size: int) -> object:
        if len(content) < size:
            raise BadInputError("the pickle is cut short")
        if opcode in _TEXTS:
            # A path that is not Unicode is pickled with surrogates, which protobuf refuses.
            text = content.decode(errors="replace")
            return self._texts.setdefault(text, text)
        return int.from_bytes(content, "little", signed=True) if opcode == pickle.LONG1 else content

    def _build(self, opcode: bytes) -> None:
        if opcode == pickle.MARK:
            self._count_object()
            self._marks.append(len(self._stack))
        elif opcode == pickle.EMPTY_DICT:
            self._push({})
        elif opcode == pickle.EMPTY_LIST:
            self._push([])
        elif opcode in (pickle.SETITEM, pickle.SETITEMS):
            items = self._pop(2 if opcode == pickle.SETITEM else None)
            if any(type(key) is not str for key in items[::2]):
                raise UnknownFormatError("it has a dictionary whose keys are not strings")
            self._get_top(dict).update(zip(items[::2], items[1::2], strict=True))
        elif opcode in (pickle.APPEND, pickle.APPENDS):
            items = self._pop(1 if opcode == pickle.APPEND else None)
            self._get_top(list).extend(items)
        elif opcode in _TUPLES or opcode == pickle.TUPLE:
            self._push(tuple(self._pop(_TUPLES.get(opcode))))
        elif opcode in _CONSTANTS:
            self._stack.append(_CONSTANTS[opcode])
        else:
            raise _explain(opcode)

    def _count_object(self) -> None:
        self._objects += 1
        if self._objects > self._max_objects:
            raise BadInputError(
                f"the pickle holds over {self._max_objects:,} objects, the limit for its size"
            )

    def _push(self, value: object) -> None:
        self._count_object()
        self._stack.append(value)

    def _pop(self, count: int | None) -> list[Any]:
        """Without a count, all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        if not 0 <= start <= len(self._stack):
            raise IndexError(start)
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _get_top(self, kind: type) -> Any:
        if type(self._stack[-1]) is not kind:
            raise ValueError(kind)
        return self._stack[-1]


def _explain(opcode: bytes) -> BadInputError:
    if not opcode:
        return BadInputError("the pickle is cut short")
    if opcode in _PUTS:
        return BadInputError("the pickle is damaged: a memo index is out of order")
    if opcode in _GLOBALS:
        return UnknownFormatError("it names a class or function, and loading that could run code")
    if opcode in _PERSISTENT_IDS:
        return UnknownFormatError("it refers to objects outside itself, as a checkpoint does")
    return UnknownFormatError(f"it has opcode 0x{opcode.hex()}, which no snapshot uses")
