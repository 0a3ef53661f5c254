"""`straggler`: the worker that a run's others wait for, or that falls behind them."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from stepwatch.alerts.contract import Batch, Context, Finding, Key, Rule, RuleState, Series
from stepwatch.alerts.timing.blame import (
    Blame,
    Comparison,
    Peers,
    blame_by_own_times,
    blame_server,
    blame_trainer,
    falls_behind,
)
from stepwatch.alerts.timing.blocks import cut_blocks
from stepwatch.alerts.timing.rounds import Rounds
from stepwatch.alerts.timing.slowness import Slowness
from stepwatch.alerts.timing.stretch import Stretch, Times, summarize

Group = tuple[str, str, None, str]
"""A job, a run, no worker, and a phase."""


@dataclass(slots=True)
class Suspect:
    slowness: Slowness
    fell_behind: Times | None = None
    """The others' times, while it is pending for that. They may finish long before it does."""


@dataclass(slots=True)
class Workers:
    """Of one run and phase."""

    rounds: Rounds = field(default_factory=Rounds)
    suspects: dict[str, Suspect] = field(default_factory=dict)

    def forget_absent(self) -> None:
        for worker in self.suspects.keys() - self.rounds.queues.keys():
            if self.suspects[worker].slowness.state == "quiet":
                del self.suspects[worker]


class Straggler(Rule):
    name = "straggler"

    def feed(self, batch: Batch, state: RuleState, context: Context) -> Iterator[Finding]:
        if batch.is_history:
            return
        groups: dict[Group, Workers] = {}

        def get_unfinished(series: Series) -> "array[float]":
            group = series.job, series.run, None, series.phase
            groups[group] = state.get(group) or state.setdefault(group, Workers())
            groups[group].rounds.expect(series.worker)
            unfinished: array[float] = state.setdefault(series, array("d"))
            return unfinished

        for series, block in cut_blocks(batch.durations, get_unfinished, by_number=True):
            workers = groups[series.job, series.run, None, series.phase]
            workers.rounds.add(series.worker, summarize(block))
        for group, workers in groups.items():
            yield from _Comparer(group, workers, context).compare()


class _Comparer:
    def __init__(self, group: Group, workers: Workers, context: Context) -> None:
        self._job, self._run, _, self._phase = group
        self._workers, self._context = workers, context
        self._ratio = context.settings_for(self._job).straggler.ratio

    def compare(self) -> Iterator[Finding]:
        for present, due in self._workers.rounds.take():
            peers = Peers(present.values()) if len(present) > 1 else None
            for worker in due:
                if peers:
                    yield from self._compare_with(peers, worker, present[worker])
                else:
                    yield from self._confirm(worker, present[worker])
        for worker, queue in self._workers.rounds.queues.items():
            while queue and self._get_suspect(worker).fell_behind:
                yield from self._confirm(worker, queue.pop(0))
        self._workers.forget_absent()

    def _compare_with(self, peers: Peers, worker: str, own: Stretch) -> Iterator[Finding]:
        suspect = self._get_suspect(worker)
        ratio, trains = suspect.slowness.adjust(self._ratio), self._phase == "train"
        find_blame = blame_trainer if trains else blame_server
        blame = find_blame(own, peers, ratio) if peers.could_differ(own, ratio) else None
        suspect.fell_behind = None
        if blame and trains and falls_behind(own.times, others := peers.find_others(own), ratio):
            suspect.fell_behind = None if blame.is_waited_for else others
        yield from self._record(worker, own, blame)

    def _confirm(self, worker: str, own: Stretch) -> Iterator[Finding]:
        if others := self._get_suspect(worker).fell_behind:
            yield from self._record(worker, own, blame_by_own_times(own.times, others, self._ratio))

    def _record(self, worker: str, own: Stretch, blame: Blame | None) -> Iterator[Finding]:
        suspect = self._get_suspect(worker)
        suspect.slowness.add(blame is not None, own.first_step)
        if suspect.slowness.state != "pending":
            suspect.fell_behind = None
        describe = partial(_describe, blame) if blame else None
        yield from suspect.slowness.report(
            self._make_key(worker), own.last_start_seconds, own.last_step, self._context, describe
        )

    def _get_suspect(self, worker: str) -> Suspect:
        suspects = self._workers.suspects
        if worker not in suspects:
            suspects[worker] = Suspect(Slowness.resume(self._make_key(worker), self._context))
        return suspects[worker]

    def _make_key(self, worker: str) -> Key:
        return Key(self._job, self._run, worker, self._phase, None, Straggler.name)


def _describe(blame: Blame, since: str) -> str:
    def compare(what: str, times: Comparison) -> str:
        return f"{what} {times.own_ms:,.1f} ms, against {times.others_ms:,.1f} ms on the others."

    if blame.steps and blame.gaps:
        where = "both in its steps and between them"
    else:
        where = "in its steps" if blame.steps else "between its steps, waiting on its data"
    sentences = [
        f"The other workers have waited for this one{since}."
        if blame.is_waited_for
        else f"This worker has been slower than the others{since}.",
        f"It is slow {where}.",
    ]
    if blame.steps:
        sentences.append(compare("The work in a step takes", blame.steps))
    if blame.gaps:
        sentences.append(compare("A gap takes", blame.gaps))
    return " ".join(sentences)
