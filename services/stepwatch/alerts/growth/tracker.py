"""One series' state: quiet, pending or firing."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stepwatch.alerts.findings import Floats, State
from stepwatch.alerts.growth.calm import RESTING_SCALES, find_doubtful, is_calm
from stepwatch.alerts.growth.episode import Episode, measure_level_bytes, measure_seconds_per_step
from stepwatch.alerts.growth.history import BUCKET_POINTS, MEASURES, MERGED, History, summarise
from stepwatch.alerts.growth.intake import BLOCK_POINTS, Intake
from stepwatch.alerts.growth.review import is_worth_review, review
from stepwatch.alerts.growth.rise import Rise
from stepwatch.alerts.growth.search import search

PENDING_LOOKS = 10
ADOPTION_LOOKS = 50
_REST_BLOCKS = int(MERGED**RESTING_SCALES) * BUCKET_POINTS // BLOCK_POINTS
# Fewer series are quicker one by one.
_LEAST_TOGETHER = 3
_MOST_LOOKS_TOGETHER = 4


@dataclass(frozen=True)
class Growth:
    """`level_bytes` is where the recurring peaks stand now. The shares bound the rate."""

    measure: str
    onset_step: int
    onset_seconds: float
    grown_bytes: float
    level_bytes: float
    bytes_per_step: float
    bytes_per_second: float | None
    slowest_share: float
    fastest_share: float


@dataclass(frozen=True)
class Look:
    """`growth` is None only when quiet."""

    step: int
    seconds: float
    state: State
    growth: Growth | None


class GrowthTracker:
    """Judges one series from its past alone, in bounded space.

    Its methods take equal-length arrays in time order, in which NaN is unknown.
    """

    def __init__(self, firing: bool = False) -> None:
        """With `firing`, an alert is already open: it stays so if the growth is found again."""
        self._intake = Intake()
        self._history = History()
        self._state: State = "firing" if firing else "quiet"
        self._episode: Episode | None = None
        self._suspect: Rise | None = None
        self._looks_left = ADOPTION_LOOKS if firing else 0
        self._settled = -math.inf
        self._relapses = 0
        self._resting = False
        self._looks: tuple[Look, ...] = ()

    def prime(self, steps: Floats, seconds: Floats, peaks: Floats, helds: Floats) -> None:
        """Takes in old history, and judges nothing."""
        self.hold(steps, seconds, peaks, helds)
        if self._intake.count_waiting() >= BLOCK_POINTS:
            self._history.extend(summarise(self._intake.draw()))
            self._history.pass_on_teeth()
            self._history.pack()

    def feed(self, steps: Floats, seconds: Floats, peaks: Floats, helds: Floats) -> list[Look]:
        """Looks at every tenth point, or every eightieth while the series is calm.

        The changes of state do not depend on how calls are cut. Returns each change, and the
        call's last look too if there is growth to describe.
        """
        self.hold(steps, seconds, peaks, helds)
        return self.judge()

    def hold(self, steps: Floats, seconds: Floats, peaks: Floats, helds: Floats) -> None:
        """The first half of `feed`."""
        self._intake.hold((steps, seconds, peaks, helds))

    def judge(self) -> list[Look]:
        """The second half of `feed`."""
        looks, self._looks = list(self._looks), ()
        if not self._is_due():
            return looks
        points = self._intake.draw()
        buckets, start = summarise(points), 0
        while start < points.shape[1]:
            end = start + self._count_blocks_to_look() * BLOCK_POINTS
            scales = self._history.extend(buckets.cut(start // BUCKET_POINTS, end // BUCKET_POINTS))
            if end > points.shape[1]:
                break
            looks += self._report(scales, points[:, end - 1], is_last=end == points.shape[1])
            start = end
        self._history.pack()
        return looks

    @staticmethod
    def rest_together(trackers: Sequence["GrowthTracker"]) -> None:
        """Between `hold` and `judge`, it saves most of the latter's time, and changes no result.

        The workers of a run have equally long histories, so theirs can be stacked as one array.
        """
        for _ in range(_MOST_LOOKS_TOGETHER):
            by_length = defaultdict(list)
            for tracker in trackers:
                if tracker._resting and tracker._is_due():
                    by_length[tracker._history.count].append(tracker)
            groups = [group for group in by_length.values() if len(group) >= _LEAST_TOGETHER]
            for group in groups:
                GrowthTracker._look_together(group)
            trackers = [tracker for group in groups for tracker in group]

    @staticmethod
    def _look_together(alike: Sequence["GrowthTracker"]) -> None:
        count = alike[0]._count_blocks_to_look() * BLOCK_POINTS
        points = Intake.draw_together([tracker._intake for tracker in alike], count)
        histories = [tracker._history for tracker in alike]
        stacked = History.stack(histories)
        scales = stacked.extend(summarise(points))
        stacked.assume_garbage((0.0, 0.0))
        stacked.deal(histories)
        for index in find_doubtful(stacked, scales).nonzero()[0].tolist():
            tracker = alike[index]
            tracker._looks += tracker._report(scales, points[:, index, -1], is_last=False)
            tracker._history.pack()

    def count_points_to_look(self) -> tuple[int, int]:
        """How many more the next look needs, and how many it can be put off for."""
        due = self._count_blocks_to_look() * BLOCK_POINTS - self._intake.count_waiting()
        return due, due + self._resting * _REST_BLOCKS * BLOCK_POINTS

    def _is_due(self) -> bool:
        return self._intake.count_waiting() >= self._count_blocks_to_look() * BLOCK_POINTS

    def _count_blocks_to_look(self) -> int:
        if not self._resting:
            return 1
        return _REST_BLOCKS - self._history.count * BUCKET_POINTS // BLOCK_POINTS % _REST_BLOCKS

    def _report(self, scales: int, point: Floats, is_last: bool) -> tuple[Look, ...]:
        """Looks, now that so many scales gained a bucket. Returns that if it is worth telling."""
        now, seconds, *_, step = point.tolist()
        before = self._state
        self._look(scales, now)
        changed = self._state != before
        if changed or (is_last and self._state != "quiet"):
            growth = self._describe(now)
            if changed or growth is not None:
                return (Look(int(step), seconds, self._state, growth),)
        return ()

    def _look(self, scales: int, now: float) -> None:
        finest = 0
        if scales > RESTING_SCALES:
            self._history.pass_on_teeth()
            self._resting = self._state == "quiet" and is_calm(self._history)
            finest = RESTING_SCALES if self._resting else 0
        if self._state != "firing":
            self._watch(range(finest, scales))
        elif self._episode is None:
            self._adopt()
        else:
            self._follow(self._episode, now)
        self._resting &= self._state == "quiet"

    def _search(self, scales: range) -> Rise | None:
        return search(self._history, scales, self._intake.first_position, self._settled)

    def _watch(self, scales: range) -> None:
        rise = self._search(scales)
        if rise is None:
            self._looks_left -= 1
            if self._looks_left <= 0:
                self._state, self._suspect = "quiet", None
        elif is_worth_review(rise) and (leak := review(self._history, rise)):
            self._open(leak)
        else:
            self._state, self._suspect = "pending", rise
            # A coarse scale is searched seldom, and its suspicion has to last until the next time.
            self._looks_left = max(self._looks_left - 1, PENDING_LOOKS * 2**rise.scale)

    def _adopt(self) -> None:
        rise = self._search(range(len(self._history.scales)))
        self._looks_left -= 1
        if rise is not None:
            self._open(rise)
        elif self._looks_left <= 0:
            self._state = "quiet"

    def _open(self, rise: Rise) -> None:
        self._state, self._suspect, self._looks_left = "firing", None, 0
        self._episode = Episode(self._history, rise, self._relapses)

    def _follow(self, episode: Episode, now: float) -> None:
        stop = episode.find_stop(self._history, now)
        if stop is not None:
            self._state, self._episode, self._settled = "quiet", None, stop
            self._relapses += 1

    def _describe(self, now: float) -> Growth | None:
        history = self._history
        episode = Episode(history, self._suspect) if self._suspect else self._episode
        if episode is None:
            return None
        rate = episode.estimate_rate(history, now)
        pace = measure_seconds_per_step(history, rate.since)
        # Even a perfect fit of the past leaves doubt about the steps to come.
        doubt = 1.1 + 2.5 * rate.error_share
        return Growth(
            measure=MEASURES[episode.measure],
            onset_step=episode.onset_step,
            onset_seconds=episode.onset_seconds,
            grown_bytes=episode.measure_grown_bytes(now, rate),
            level_bytes=measure_level_bytes(history, now, rate, episode.measure),
            bytes_per_step=rate.bytes_per_step,
            bytes_per_second=rate.bytes_per_step / pace if pace else None,
            slowest_share=1 / doubt,
            fastest_share=doubt,
        )
