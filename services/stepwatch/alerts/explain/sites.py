"""A cause from a worker's own diagnoses, if they account for its growth."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from stepwatch.alerts.database import Database
from stepwatch.alerts.points import tabulate
from stepwatch.units import format_bytes
from stepwatch.wire.frames import name_line

# A site explains growth if it has from half of it to twice it. More is memory that is freed later.
_MOST_RATIO = 2.0
# Of several holders that together explain it, the largest must have this share.
_LEAST_SHARE = 0.3
UNEXPLAINED = "The job's own diagnosis does not explain this growth."

# Children are asked together, at one step, and each answers for itself.
_LATEST = """
    SELECT job, run, worker, allocator, step, reported_at, kind, file, line, code, holder, contents,
           bytes, bytes_per_step, bytes_per_second
    FROM memory_sites SEMI JOIN diagnosed USING (job, run, worker)
    QUALIFY dense_rank() OVER (PARTITION BY job, run, worker, allocator ORDER BY reported_at DESC)
        <= 64
    ORDER BY reported_at DESC, bytes_per_second DESC NULLS LAST, bytes DESC"""


@dataclass(frozen=True)
class Site:
    allocator: str
    step: int | None
    reported_at: datetime
    kind: str
    file: str | None
    line: int | None
    code: str | None
    holder: str | None
    contents: str | None
    held_bytes: int | None
    bytes_per_step: float | None
    bytes_per_second: float | None


class Cause(NamedTuple):
    words: str
    file: str | None = None
    line: int | None = None
    holder: str | None = None

    def as_columns(self) -> dict[str, object]:
        return dict(zip(("cause", "cause_file", "cause_line", "cause_holder"), self, strict=True))


class Growing(NamedTuple):
    """What has to be explained. Without `since`, how much has grown by a diagnosis is unknown."""

    allocator: str
    bytes_per_second: float
    since: datetime | None
    bytes_per_step: float | None = None


def read_sites(
    db: Database, workers: Sequence[tuple[str | None, ...]]
) -> dict[tuple[str | None, ...], list[Site]]:
    """The newest first."""
    db.register("diagnosed", tabulate(workers, "job", "run", "worker"))
    sites = defaultdict(list)
    for row in db.execute(_LATEST).fetchall():
        sites[row[:3]].append(Site(*row[3:]))
    return sites


def find_cause(sites: Sequence[Site], growing: Growing) -> Cause | None:
    """From the newest diagnosis that explains it, and best one with a line. None without any."""
    allocator = "host" if growing.allocator == "heap" else growing.allocator
    diagnoses = _split([site for site in sites if site.allocator == allocator])
    causes = [cause for diagnosis in diagnoses if (cause := _explain(diagnosis, growing))]
    if causes:
        return next((cause for cause in causes if cause.line), causes[0])
    looks = [diagnosis for diagnosis in diagnoses if any(s.bytes_per_second for s in diagnosis)]
    return Cause(_describe_unexplained(looks[0], growing)) if looks else None


def describe_largest(sites: Iterable[Site], allocator: str) -> Cause | None:
    """For a death: the holder that had the most, with no claim that it leaks."""
    holders = [s for s in sites if s.allocator == allocator and s.kind == "keeps" and s.held_bytes]
    latest = [site for site in holders if site.reported_at == holders[0].reported_at]
    if not latest:
        return None
    site = max(latest, key=lambda site: site.held_bytes or 0)
    size = format_bytes(site.held_bytes or 0)
    return Cause(f"The largest holder was {_name_holder(site)}, with {size}.", holder=site.holder)


def _split(sites: Sequence[Site]) -> list[list[Site]]:
    def key(site: Site) -> object:
        return site.step if site.allocator == "children" and site.step else site.reported_at

    diagnoses = []
    for _, group in groupby(sites, key):
        merged: dict[object, Site] = {}
        for site in group:
            same = site.kind, site.file, site.line, site.holder, site.bytes_per_second is None
            merged[same] = _add(merged[same], site) if same in merged else site
        diagnoses.append(list(merged.values()))
    return diagnoses


def _add(one: Site, other: Site) -> Site:
    names = "held_bytes", "bytes_per_step", "bytes_per_second"
    sums = {name: (getattr(one, name) or 0) + (getattr(other, name) or 0) or None for name in names}
    return replace(one, **sums)  # type: ignore[arg-type]


def _misfit(amount: float | None, expected: float | None) -> float:
    """1 is a perfect match."""
    return max(amount / expected, expected / amount) if amount and expected else math.inf


def _find_rate_at_pace_of(sites: list[Site], growing: Growing) -> float:
    """A job may have taken its steps faster or slower at the diagnosis than it does now."""
    for site in sites:
        if growing.bytes_per_step and site.bytes_per_step and site.bytes_per_second:
            return growing.bytes_per_step * site.bytes_per_second / site.bytes_per_step
    return growing.bytes_per_second


def _explain(sites: list[Site], growing: Growing) -> Cause | None:
    rates = growing.bytes_per_second, _find_rate_at_pace_of(sites, growing)
    return next(filter(None, (_explain_rate(sites, growing, rate) for rate in rates)), None)


def _explain_rate(sites: list[Site], growing: Growing, rate: float) -> Cause | None:
    seconds = growing.since and (sites[0].reported_at - growing.since).total_seconds()
    grown = rate * seconds if seconds and seconds > 0 else None
    keepers = [site for site in sites if site.kind == "keeps" and site.bytes_per_second]
    # A list that is emptied at each epoch grows as a leak does, but never holds much.
    keepers = [k for k in keepers if (k.held_bytes or math.inf) >= (grown or 0) * _LEAST_SHARE]

    def misfit(keeper: Site) -> float:
        # One that grows only in one phase was seen at that phase's rate.
        return min(_misfit(keeper.bytes_per_second, rate), _misfit(keeper.held_bytes, grown))

    fitting = [keeper for keeper in keepers if misfit(keeper) <= _MOST_RATIO]
    if not fitting and _misfit(sum(k.bytes_per_second or 0 for k in keepers), rate) <= _MOST_RATIO:
        fitting = [k for k in keepers if _LEAST_SHARE <= (k.bytes_per_second or 0) / rate <= 1]
    lines = [site for site in sites if site.kind == "allocates" and site.bytes_per_second]
    if fitting:
        keeper = min(fitting, key=misfit)
        source = next((s for s in lines if s.holder and s.holder == keeper.holder), None)
        has_usual_rate = _LEAST_SHARE <= (keeper.bytes_per_second or 0) / rate <= _MOST_RATIO
        return _describe(keeper, source, has_usual_rate)
    lines = [s for s in lines if not s.holder and _misfit(s.bytes_per_second, rate) <= _MOST_RATIO]
    if len(lines) == 1:
        [site] = lines
        words = f"{name_line(site.file, site.line, site.code)} allocates {_name_rate(site)}"
        return Cause(f"{words}, which is never freed.", site.file, site.line)
    return None


def _describe(keeper: Site, source: Site | None, has_usual_rate: bool) -> Cause:
    amount = _name_rate(keeper) if has_usual_rate else format_bytes(keeper.held_bytes or 0)
    if keeper.line:
        place = name_line(keeper.file, keeper.line, keeper.code)
        words = f"{place} keeps {amount} in {_name_holder(keeper)}."
    else:
        words = f"{amount} is kept in {_name_holder(keeper)}."
    if source and (source.file, source.line) != (keeper.file, keeper.line):
        code = None if keeper.line else source.code
        words += f" It is allocated at {name_line(source.file, source.line, code)}."
    site = keeper if keeper.line or not source else source
    return Cause(words, site.file, site.line, keeper.holder)


def _describe_unexplained(sites: list[Site], growing: Growing) -> str:
    seen = [site for site in sites if site.kind != "unexplained" and site.bytes_per_second]
    words = "It found no object or line that grows."
    if seen:
        site = max(seen, key=lambda site: (site.kind == "keeps", site.bytes_per_second))
        where = _name_holder(site) if site.holder or site.contents else "one line's allocations"
        share = (site.bytes_per_second or 0) / _find_rate_at_pace_of([site], growing)
        words = f"The most that it saw was {_name_rate(site)} in {where}, or {share:.0%} of it."
    others = "fragmentation, or native code that it cannot see"
    if growing.allocator == "children":
        others = (
            "forked workers copying their parent's pages, as they read a list of Python objects"
        )
    return f"{UNEXPLAINED} {words} The cause may be {others}."


def _name_holder(site: Site) -> str:
    return ", ".join(filter(None, (site.holder and f"`{site.holder}`", site.contents)))


def _name_rate(site: Site) -> str:
    if site.bytes_per_step:
        return f"{format_bytes(site.bytes_per_step)} a step"
    return f"{format_bytes(site.bytes_per_second or 0)} a second"
