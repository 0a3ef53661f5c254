"""Finds the objects that keep a job's growing memory, by comparing two counts.

Both functions run on a background thread while the job goes on. They call `yield_to_job` every few
milliseconds, run none of the job's code, and keep none of its objects once they return.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from io import StringIO

from stepwatch.client.diagnose import raw_objects as raw
from stepwatch.client.diagnose import tensors
from stepwatch.client.diagnose.counts import Change, Count, Counts
from stepwatch.client.diagnose.holder_names import OURS, Place, name_by_owners
from stepwatch.client.diagnose.weights import Scale

__all__ = ["Counts", "Holder", "count_containers", "find_holders"]

_MOST_HOLDERS = 12
_MOST_GROUPS = 200
_MOST_MEMBERS = 2000
_NOUNS = {"numpy": "array", "torch": "tensor", "tensorflow": "tensor", "jax": "array"}


@dataclass(frozen=True)
class Holder:
    id: int
    """The same for one holder in every count, even if it is rebound. It is not an address."""
    name: str
    contents: str
    bytes: Mapping[str, int]
    """All that it keeps, by allocator."""
    grown_bytes: Mapping[str, int]
    replaced_bytes: Mapping[str, int]
    """How much is new in a container that did not grow.

    It can be too low for a queue that turned over more than once, since Python reuses addresses.
    """
    places: tuple[Place, ...] = field(default=(), repr=False)
    """The parts that grew most, by which `LineWatch` finds them again."""


def count_containers(yield_to_job: Callable[[], None]) -> Counts:
    return Count(None, False, raw.Pacer(yield_to_job)).counts


def find_holders(
    earlier: Counts | None, yield_to_job: Callable[[], None]
) -> tuple[list[Holder], Counts]:
    """The heaviest by growth or turnover, and fresh counts.

    Without `earlier` they are the heaviest of all, and the counts are of no use for a comparison.
    """
    pace = raw.Pacer(yield_to_job)
    count = Count(earlier, True, pace)
    changes = _without_new_items(count, earlier)
    count.containers.clear()
    count.values.clear()
    weigher = _Weigher(changes, count.shared, pace)
    groups = _group([change for change in changes if not weigher.is_new_item(change)])
    groups.sort(key=lambda group: (group[0].place is None, -sum(map(_changed, group))))
    named = sum(group[0].place is not None for group in groups)
    groups = groups[: min(named, 5 * _MOST_GROUPS)] + groups[named : named + _MOST_GROUPS]
    changes = [change for group in groups for change in group]
    weigher.note_held(changes)
    weighed = [(_weight(weigher.holder(group, sample=2)), group) for group in groups]
    weighed.sort(key=lambda pair: -pair[0])
    # Naming what the walk did not reach takes more scans, which a light one is not worth.
    least = max(weighed[0][0] // 20, 16_384) if weighed else 0
    changes = [
        change
        for weight, group in weighed[: 3 * _MOST_HOLDERS]
        if weight and (group[0].place or weight >= least)
        for change in group
    ]
    del groups, weighed
    places = name_by_owners({id(change.value) for change in changes if not change.place}, pace)
    changes = [
        replace(change, place=change.place or places.get(id(change.value)))
        for change in changes
        if not _is_new_and_nested(change, places.get(id(change.value)))
    ]
    if any(issubclass(type(change.value), StringIO) for change in changes):
        # In Python 3.11 a StringIO keeps its text in a list to which nothing visibly refers.
        changes = [change for change in changes if change.place or not _holds_text(change.value)]
    weigher.note_held(changes)
    holders = [weigher.holder(group, sample=16) for group in _group(changes)]
    holders = [holder for holder in holders if _weight(holder) and not holder.name.startswith(OURS)]
    return sorted(holders, key=_weight, reverse=True)[:_MOST_HOLDERS], count.counts


def _changed(change: Change) -> int:
    return change.added + change.replaced


def _weight(holder: Holder) -> int:
    return sum(holder.grown_bytes.values()) + sum(holder.replaced_bytes.values())


def _without_new_items(count: Count, earlier: Counts | None) -> list[Change]:
    """What is new inside a changed container is weighed with it, and is not the thing to fix."""
    kept, explained = [], set()
    for change in (*count.containers.values(), *count.values):
        if (outer := count.changed_above(change.place)) is None:
            kept.append(change)
        elif earlier and _grew_inside(change, outer, earlier):
            kept.append(change)
            explained.add(id(outer.value))
    # A dict of running totals is not a buffer that turns over.
    return [change for change in kept if not (change.replaced and id(change.value) in explained)]


def _grew_inside(change: Change, outer: Change, earlier: Counts) -> bool:
    # In a buffer, a new item may have the address or position of an old one, and seem to grow.
    is_record = issubclass(type(outer.value), dict) and outer.size <= 32
    if change.kind != "container":
        return is_record and not outer.added
    if is_record and not outer.added:
        return change.added > 0
    return bool(change.added and earlier.lengths.get(id(change.value)) and not outer.replaced)


def _is_new_and_nested(change: Change, place: Place | None) -> bool:
    return place is not None and place.position is not None and change.added == change.size


def _holds_text(container: object) -> bool:
    return type(container) is list and any(
        type(item) is str for item in raw.spread(container, 1, 1)
    )


def _identity(change: Change) -> int:
    if change.place is None:
        return id(change.value)
    place = change.place.outermost()
    return hash((place.name, place.owner if place.is_local else 0))


def _group(changes: list[Change]) -> list[list[Change]]:
    """Lists in one dict are one holder, and so is one attribute of many instances."""
    groups: dict[int, list[Change]] = {}
    for change in changes:
        groups.setdefault(_identity(change), []).append(change)
    return list(groups.values())


class _Weigher:
    def __init__(self, changes: list[Change], shared: set[int], pace: Callable[[], None]) -> None:
        added: Counter[int] = Counter()
        for change in changes:
            pace()
            if len(added) < 100_000:
                newest = min(_changed(change), 20_000)
                added.update(map(id, raw.spread(change.value, newest, 20_000)))
                if issubclass(type(change.value), dict):
                    added.update(map(id, raw.spread(change.value, newest, 20_000, keys=True)))
        self._scale = Scale(shared, added, pace)
        self._added = added
        self._shared = shared
        self._pace = pace

    def is_new_item(self, change: Change) -> bool:
        is_new = change.place is None and change.added == change.size
        return is_new and id(change.value) in self._added

    def note_held(self, changes: list[Change]) -> None:
        self._scale.held_by_caller = Counter(id(change.value) for change in changes)

    def holder(self, group: list[Change], sample: int) -> Holder:
        """`sample` bounds how many members are weighed, and how many items of each."""
        chosen = group[:: -(-len(group) // max(sample, 8))]
        scale = len(group) / len(chosen)
        totals: list[Counter[str]] = [Counter(), Counter(), Counter()]
        growth, contents = [], []
        graphs = tensors.Graphs(self._shared, self._pace), tensors.Graphs(self._shared, self._pace)
        for change in chosen:
            self._pace()
            if change.kind == "container":
                text, *parts = self._container(change, sample)
            else:
                text, *parts = self._value(change, sample, *graphs)
            for total, part in zip(totals, parts, strict=True):
                total.update({name: int(size * scale) for name, size in part.items()})
            growth.append(parts[1].total() + parts[2].total())
            contents.append(text)
        whole, grown, replaced = (+total for total in totals)
        text = contents[growth.index(max(growth))]
        if len(chosen) == len(group):
            pairs = zip(group, growth, strict=True)
            group = [change for change, size in pairs if 4 * size >= max(growth)]
        if len(group) > 1 and group[0].kind == "container":
            text = _describe(group)
        places = [change.place or Place(id(change.value), "", "", 0) for change in group]
        whole |= grown | replaced
        name = places[0].name
        members = tuple(places[:_MOST_MEMBERS])
        return Holder(_identity(group[0]), name, text, whole, grown, replaced, members)

    def _container(
        self, change: Change, sample: int
    ) -> tuple[str, Counter[str], Counter[str], Counter[str]]:
        weigh = self._scale.weigh_newest
        grown = weigh(change.value, change.added, sample)
        is_whole = sample <= 2 or change.added == change.size
        whole = grown if is_whole else weigh(change.value, change.size, sample)
        return _describe([change]), whole, grown, weigh(change.value, change.replaced, sample)

    def _value(
        self, change: Change, sample: int, new: tensors.Graphs, every: tensors.Graphs
    ) -> tuple[str, Counter[str], Counter[str], Counter[str]]:
        storage = tensors.storage_of(change.value, change.kind)
        allocator = storage.allocator if storage else "host"
        whole, grown = Counter({allocator: change.size}), Counter({allocator: change.added})
        text = _with_article(_NOUNS.get(change.kind, "string"))
        if change.after_node is not None:
            graph = new.weigh(change.value, change.after_node)
            if graph.continues or change.after_node < 0:
                grown += graph.bytes
                graph = every.weigh(change.value) if sample > 2 else graph
                whole += graph.bytes
                if graph.bytes.total() > change.size:
                    over = "over " if graph.nodes >= tensors.MOST_NODES else ""
                    text = f"an autograd graph of {over}{graph.nodes:,} nodes"
        return text, whole, grown, Counter()


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0].lower() in 'aeio' else 'a'} {noun}"


def _describe(group: list[Change]) -> str:
    container, size = group[0].value, sum(change.size for change in group)
    base = raw.base_of(type(container))
    kind = _with_article(base.__name__) if len(group) == 1 else f"{len(group):,} {base.__name__}s"
    if base in raw.BUFFERS:
        return f"{kind} of {size:,} bytes"
    nouns = Counter(_noun(type(item)) for item in raw.spread(container, group[0].size, 9))
    noun = nouns.most_common(1)[0][0] if nouns else "item"
    return f"{kind} of {size:,} {noun}{'' if size == 1 else 's'}"


def _noun(cls: type) -> str:
    name: str = raw.of_class(cls, "__name__")
    plain = {"str": "string", "bytes": "byte string", "_lru_list_elem": "result"}
    if noun := _NOUNS.get(tensors.framework_of(cls)) or plain.get(name):
        return noun
    return name if name.islower() and not name.endswith("s") else f"{name} object"
