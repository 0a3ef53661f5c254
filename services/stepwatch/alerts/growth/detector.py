"""Follows each series from quiet to firing and back. `feed` is the way in."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stepwatch.alerts.growth import constants as c
from stepwatch.alerts.growth.episode import Episode, Growth
from stepwatch.alerts.growth.evidence import Precedent, find_rise, is_worth_watching
from stepwatch.alerts.growth.history import (
    HELD_MEAN,
    PEAK_CEILING,
    PEAK_MEAN,
    POINT_COLUMNS,
    POINT_HELD,
    POINT_LIMIT,
    POINT_PEAK,
    POINT_STEP,
    SECONDS,
    Floats,
    History,
)
from stepwatch.alerts.growth.trends import Trends, fit_trends

__all__ = ["Detector", "Growth", "Look", "feed"]

State = Literal["quiet", "pending", "firing"]
_POINT_BYTES = POINT_COLUMNS * 8


@dataclass(frozen=True)
class Look:
    seconds: float
    step: int | None
    state: State
    growth: Growth | None  # None only when quiet


class Detector:
    """The state of one series: bounded, and picklable.

    `is_firing` says that an alert is already open. The first look after the history then keeps it
    firing if memory is still growing, and otherwise reports quiet.
    """

    def __init__(self, is_firing: bool = False) -> None:
        self.state: State = "firing" if is_firing else "quiet"
        self._history = History()
        self._buffer = bytearray()
        self._episode: Episode | None = None
        self._next_look = c.MIN_POINTS
        # Points can be buffered with no more ado until there are this many bytes, or one is higher.
        self._buffer_bytes = c.MIN_POINTS * _POINT_BYTES
        self._wake_peak = self._wake_held = math.inf
        self._precedent = Precedent()

    def remark(self) -> Literal["too_short", "rises_but_too_short"] | None:
        """Why a series that has ended without firing may not be healthy, if there is a reason."""
        points = np.frombuffer(bytes(self._buffer)).reshape(-1, POINT_COLUMNS)
        history = copy.copy(self._history)
        with np.errstate(all="ignore"):
            if len(points):
                history.extend(points)
            seconds = -history.read()[SECONDS, 0] if history.count else 0
            steps = history.steps or seconds / c.SECONDS_PER_STEP
            is_long = history.count >= c.MIN_POINTS and max(history.count, steps) >= c.MIN_STEPS
            if self.state == "firing" or (is_long and self.state == "quiet"):
                return None
            if self.state == "pending":
                return "rises_but_too_short"
            peaks = history.read()[PEAK_MEAN]
            quarters = [part.mean() for part in np.array_split(peaks, 4) if len(part)]
            least = max(c.MIN_GROWTH_BYTES, c.MIN_GROWTH_SHARE * max(quarters, default=0))
            rises = len(quarters) == 4 and np.diff(quarters).min() >= least / 4
        return "rises_but_too_short" if rises else "too_short"

    def _take_history(self, points: Floats) -> None:
        self._flush()
        for start in range(0, len(points), c.HISTORY_CHUNK_POINTS):
            self._history.extend(points[start : start + c.HISTORY_CHUNK_POINTS])
        self._next_look = max(self._history.count + 1, c.MIN_POINTS)
        self._size_buffer()

    def _take(self, points: Floats) -> list[Look]:
        """Stops at the same points however the series is cut into calls."""
        looks: list[Look] = []
        latest = None
        while len(points):
            part = points[: (self._buffer_bytes - len(self._buffer)) // _POINT_BYTES]
            wakes = (part[:, POINT_PEAK] > self._wake_peak) | (
                part[:, POINT_HELD] > self._wake_held
            )
            is_woken = bool(wakes.any())
            taken = int(wakes.argmax()) + 1 if is_woken else len(part)
            self._buffer += part[:taken].tobytes()
            points = points[taken:]
            if is_woken or len(self._buffer) == self._buffer_bytes:
                self._flush()
                if is_woken or self._history.count >= self._next_look:
                    before, latest = self.state, self._look()
                    if latest.state != before:
                        looks.append(latest)
                self._size_buffer()
        if latest and latest.state != "quiet" and not (looks and looks[-1] is latest):
            looks.append(latest)
        return looks

    def _flush(self) -> None:
        if self._buffer:
            self._history.extend(np.frombuffer(self._buffer).reshape(-1, POINT_COLUMNS))
            self._buffer = bytearray()

    def _size_buffer(self) -> None:
        points = min(self._next_look - self._history.count, c.BUFFER_POINTS)
        self._buffer_bytes = points * _POINT_BYTES

    def _look(self) -> Look:
        history = self._history
        trends = fit_trends(history)
        episode = self._update(trends)
        growth = episode.describe(history, trends) if episode else None
        self._schedule(trends, episode)
        step = history.latest[POINT_STEP]
        return Look(history.seconds, int(step) if math.isfinite(step) else None, self.state, growth)

    def _update(self, trends: Trends) -> Episode | None:
        """Moves the state on, and returns the growth that is pending or firing."""
        history, episode = self._history, self._episode
        if episode and episode.clock_row != trends.clock_row:
            # Its rates are in other units now, so it is found afresh.
            episode = self._episode = None
        is_open = self.state == "firing" and episode is None
        rise = find_rise(history, trends, self._precedent, is_open)
        if episode is None:
            if rise is None:
                self.state = "quiet"
                return None
            episode = Episode(history, trends, rise)
            if rise.is_confirmed or is_open:
                self.state, self._episode = "firing", episode
            else:
                self.state = "pending"
            return episode

        if rise and rise.is_confirmed:
            episode.refit(trends, rise)
        if precedent := episode.find_end(history, trends, rise):
            self.state, self._episode, self._precedent = "quiet", None, precedent
        return self._episode

    def _schedule(self, trends: Trends, episode: Episode | None) -> None:
        history = self._history
        if episode:
            gap = max(c.RISING_GAP_SHARE * (history.count - episode.onset_point), 1)
        else:
            share = c.RISING_GAP_SHARE if is_worth_watching(trends) else c.CALM_GAP_SHARE
            gap = max(share * history.count, c.MIN_CALM_GAP_POINTS)
        self._next_look = history.count + int(min(gap, c.MAX_GAP_POINTS))

        first = history.edges.searchsorted(history.count - c.WAKE_POINTS)
        highs = np.fmax.reduce(trends.buckets[:, first:], axis=1).tolist()
        peak, room = highs[PEAK_CEILING], history.latest[POINT_LIMIT] - highs[PEAK_CEILING]
        margin = max(c.WAKE_SHARE * (room if 0 < room < peak else peak), c.MIN_GROWTH_BYTES)
        self._wake_peak, self._wake_held = peak + margin, highs[HELD_MEAN] + margin


def feed(
    detectors: Sequence[Detector], rows: Floats, offsets: Sequence[int], is_history: bool = False
) -> list[tuple[int, Look]]:
    """Gives detector i `rows[offsets[i]:offsets[i + 1]]`: seconds, step, peak, held and limit.

    NaN is unknown. Returns, with the detector's index, a look at each change of state, and the
    call's last look too while the series is not quiet. With `is_history` it only takes the points
    in, and returns nothing.
    """
    rows = np.ascontiguousarray(rows[: offsets[-1] if len(offsets) else 0], np.float64)
    if not len(rows):
        return []
    found: list[tuple[int, Look]] = []
    bounds = np.asarray(offsets)
    filled = np.flatnonzero(np.diff(bounds))
    starts, stops = bounds[filled], bounds[filled + 1]
    peaks, helds = (np.fmax.reduceat(rows[:, at], starts) for at in (POINT_PEAK, POINT_HELD))
    raw = rows.data.cast("B")
    calls = zip(*(each.tolist() for each in (filled, starts, stops, peaks, helds)), strict=True)
    # Unknown figures and clocks that stand still give NaN, which fails every test for growth.
    with np.errstate(all="ignore"):
        for index, start, stop, peak, held in calls:
            detector = detectors[index]
            if is_history:
                detector._take_history(rows[start:stop])
            elif (
                len(detector._buffer) + (stop - start) * _POINT_BYTES >= detector._buffer_bytes
                or peak > detector._wake_peak
                or held > detector._wake_held
            ):
                found += [(index, look) for look in detector._take(rows[start:stop])]
            else:
                detector._buffer += raw[start * _POINT_BYTES : stop * _POINT_BYTES]
    return found
