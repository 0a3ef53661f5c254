"""Finds the line that adds to a holder, by watching it while the job runs a few steps.

That a holder grew while a line ran proves little, since another thread may have added to it. So a
line counts only if its code also refers to the holder and is of a kind that adds to things.
"""

import dis
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FrameType
from typing import Any

from stepwatch.client.diagnose import raw_objects as raw
from stepwatch.client.diagnose import tensors
from stepwatch.client.diagnose.container_scan import Scan
from stepwatch.client.diagnose.containers import Holder
from stepwatch.client.diagnose.holder_names import Place, Walk, namespaces
from stepwatch.client.diagnose.line_tracing import Tracer
from stepwatch.wire.frames import Frame, Stack, cut_at_user, is_users

_CONFIRMATIONS = 3
# A line that runs this often and never adds is no longer checked, to keep hot loops fast.
_MOST_MISSES = 5000
_ADDING_CALLS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"}
    | {"write", "writelines", "frombytes", "heappush", "insort", "add_", "setattr", "__setitem__"}
)


@dataclass
class _Line:
    words: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    adds: bool = False
    misses: int = 0


class _Target:
    """One holder: containers that lengthen, and variables that are bound to ever more."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.words = {word for place in holder.places for word in place.words()}
        self.ids = {key for place in holder.places for key in (place.id, place.outermost().id)}
        self.is_cache = holder.name.endswith("'s cache")
        self.containers: list[tuple[Callable[[Any], int], Any]] = []
        self.variables: list[tuple[Place, Any]] = []
        self.stacks: dict[Frame, Stack] = {}
        self.votes: Counter[Frame] = Counter()
        self.claims = 0

    def attach(self, found: dict[int, Any]) -> None:
        places = self.holder.places
        held = [found.get(place.id) for place in places]
        outer = found.get(places[0].owner) if places and places[0].position is not None else None
        if len(places) > 3 and len(siblings := raw.spread(outer, 2000, 2000)) > 32:
            held += siblings  # With a list for each user, say, others will grow next.
        bases = [(raw.base_of(type(value)), value) for value in {id(v): v for v in held}.values()]
        self.containers = [(raw.length_function(base), value) for base, value in bases if base]
        # A named container may also be replaced by a longer one.
        self.variables = [
            (place, found.get(place.owner))
            for place in places[:16]
            if (place.is_local or place.owner in found)
            and (place.position is None or not raw.base_of(type(found.get(place.id))))
        ]

    def is_done(self) -> bool:
        is_confirmed = max(list(self.votes.values()), default=0) >= _CONFIRMATIONS
        return is_confirmed or not (self.containers or self.variables)

    def drop_abandoned(self) -> None:
        # The pair and the argument are two references.
        self.containers = [pair for pair in self.containers if sys.getrefcount(pair[1]) > 2]
        self.variables = [pair for pair in self.variables if sys.getrefcount(pair[1]) > 2]

    def measure(self, frame: FrameType) -> tuple[int, list[int | None]]:
        """Its size, and how far each of its autograd graphs has come."""
        size = sum(length(container) for length, container in self.containers)
        numbers = []
        for place, owner in self.variables:
            value = _read(place, owner, frame)
            framework = tensors.framework_of(type(value))
            if storage := tensors.storage_of(value, framework):
                size += storage.bytes
            elif base := raw.base_of(type(value), (*raw.CONTAINERS, str, bytes)):
                size += raw.length_function(base)(value)
            numbers.append(tensors.node_number(value) if framework == "torch" else None)
        return size, numbers

    def is_used_by(self, line: _Line, frame: FrameType) -> bool:
        if self.variables and line.stored & self.words:
            return True
        is_named = not self.words.isdisjoint(line.words)
        if is_named and (line.adds or self.is_cache):
            return True
        values = [value for _, value in raw.variables(frame, line.words)]
        values += [dict.get(frame.f_globals, word) for word in line.words]
        for value in values:
            if type(value) is BuiltinMethodType and id(value.__self__) in self.ids:
                return value.__name__ in _ADDING_CALLS
            is_named |= id(value) in self.ids
        return is_named and (line.adds or _is_only_thread())


class LineWatch:
    """Made, started and stopped on one background thread. Only `enter_thread` is the job's."""

    def __init__(
        self,
        holders: Sequence[Holder],
        yield_to_job: Callable[[], None] = lambda: time.sleep(0.001),
    ) -> None:
        self._targets = [_Target(holder) for holder in holders]
        self._yield_to_job = yield_to_job
        self._words = {word for target in self._targets for word in target.words}
        self._lines: dict[int, dict[int, _Line]] = {}
        self._open: dict[int, tuple[int, list[tuple[_Target, int, Any]]]] = {}
        self._tracer = Tracer(self._read_code, self._on_event)

    def start(self) -> None:
        """Does nothing if a debugger, coverage or another tracer is active."""
        self._tracer.start()
        if self._tracer.is_on:
            _find_again(self._targets, raw.Pacer(self._yield_to_job))

    def enter_thread(self) -> None:
        self._tracer.enter()

    def is_done(self) -> bool:
        """Also lets go of what the job has dropped, so call it often."""
        for target in self._targets:
            target.drop_abandoned()
        return not self._tracer.is_on or all(target.is_done() for target in self._targets)

    def stop(self) -> dict[int, Stack]:
        """By `Holder.id`, the stack up to the user's line that most often added to it."""
        self._tracer.stop()
        found = {}
        for target in self._targets:
            target.containers, target.variables = [], []
            if votes := dict.copy(target.votes):
                found[target.holder.id] = target.stacks[max(votes, key=votes.__getitem__)]
        return found

    def _read_code(self, code: CodeType) -> bool:
        if "/stepwatch/client/" in code.co_filename:
            return False
        names = code.co_names + code.co_varnames + code.co_freevars
        if self._words.isdisjoint(names) and not is_users(code.co_filename):
            return False
        lines: dict[int, _Line] = {}
        for step in dis.get_instructions(_without_constants(code)):
            if not step.positions or step.positions.lineno is None:
                continue
            line = lines.setdefault(step.positions.lineno, _Line())
            if step.opcode in _NAMING:
                words = step.argval if type(step.argval) is tuple else (step.argval,)
                (line.stored if step.opname.startswith("STORE") else line.words).update(words)
                line.adds |= step.argval in _ADDING_CALLS
            is_in_place = step.opname == "BINARY_OP" and step.argrepr in ("+=", "|=")
            line.adds |= is_in_place or step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        self._lines[id(code)] = lines
        return True

    def _on_event(self, frame: FrameType, event: str) -> None:
        lines = self._lines[id(frame.f_code)]
        # A call may reuse the id of a frame that an exception ended.
        if (opened := self._open.pop(id(frame), None)) and event != "call":
            for target, claims, before in opened[1]:
                # If the claims changed, a line that this one called has been named already.
                if target.claims == claims and _has_grown(before, target.measure(frame)):
                    target.claims += 1
                    lines[opened[0]].misses = 0
                    stack = _stack(frame, opened[0])
                    target.stacks.setdefault(stack[-1], stack)
                    target.votes[stack[-1]] += 1
        line = lines.get(frame.f_lineno) if event == "line" else None
        if line is None or line.misses > (_MOST_MISSES if line.adds or line.stored else 200):
            return
        watching = [target for target in self._targets if not target.is_done()]
        line.misses += bool(watching)
        if used := [target for target in watching if target.is_used_by(line, frame)]:
            sizes = [(target, target.claims, target.measure(frame)) for target in used]
            self._open[id(frame)] = frame.f_lineno, sizes


_NAMING = frozenset(dis.hasname + dis.haslocal + dis.hasfree)


def _without_constants(code: CodeType) -> CodeType:
    # `dis` takes the repr of each constant, and generated code can have any object as one.
    return code.replace(co_consts=(None,) * len(code.co_consts))


def _has_grown(before: tuple[int, list[int | None]], after: tuple[int, list[int | None]]) -> bool:
    pairs = zip(before[1], after[1], strict=False)
    return after[0] > before[0] or any(
        old is not None and new is not None and new > old for old, new in pairs
    )


def _stack(innermost: FrameType, line: int) -> Stack:
    frames = [Frame(innermost.f_code.co_filename, line, innermost.f_code.co_name)]
    frame = innermost.f_back
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return cut_at_user(frames[::-1])


def _is_only_thread() -> bool:
    names = {thread.ident: thread.name for thread in list(threading._active.values())}  # type: ignore[attr-defined]
    return sum(not names.get(key, "").startswith("stepwatch") for key in sys._current_frames()) == 1


def _read(place: Place, owner: Any, frame: FrameType) -> Any:
    if place.is_local:
        if id(frame.f_code) != place.owner and place.word not in frame.f_code.co_freevars:
            return None
        return next((value for _, value in raw.variables(frame, [place.word])), None)
    if place.position is not None:
        return next(iter(raw.spread(owner, 128, 128)[::-1][place.position :]), None)
    if type(owner) is dict:
        return owner.get(place.word)
    if issubclass(type(owner), type):
        return raw.of_class(owner, "__dict__").get(place.word)
    return next((value for word, value in raw.attributes(owner) if word == place.word), None)


def _find_again(targets: list[_Target], pace: Callable[[], None]) -> None:
    """A holder has only ids, so that it keeps nothing alive."""
    places = [place for target in targets for place in target.holder.places]
    wanted = {key for place in places for key in (place.id, place.owner)}
    keys = {place.key for place in places}
    found: dict[int, Any] = {id(space): space for space in namespaces() if id(space) in wanted}
    seen_keys = set()
    for value, place, kind in Walk(pace):
        if place.key in keys:
            seen_keys.add(place.key)
        if place.id in wanted and kind in ("container", "instance", "other"):
            found[place.id] = value
    for owner in {place.owner for place in places if place.position is not None} & found.keys():
        items = raw.spread(found[owner], 100_000, 100_000)
        found.update((id(item), item) for item in items if id(item) in wanted)
    if missing := {p.id for p in places if p.id not in found and p.key not in seen_keys}:
        scan = Scan(pace).containers()
        found.update((id(value), value) for value, _ in scan if id(value) in missing)
    for target in targets:
        target.attach(found)
