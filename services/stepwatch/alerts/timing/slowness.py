"""Turns a series' slow blocks into pending, firing and quiet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stepwatch.alerts.contract import Context, Finding, Key, State

_CONFIRMING_BLOCKS = 3
# Below this, a difference is the scheduler's noise.
LEAST_MS = 2.0


def exceeds(ms: float, usual_ms: float, ratio: float) -> bool:
    return ms > max(usual_ms * ratio, usual_ms + LEAST_MS)


@dataclass(slots=True)
class Slowness:
    """Pending at a slow block, firing at three in a row, and quiet at three that are not."""

    state: State
    streak: int = 0
    onset_step: int | None = None

    @classmethod
    def resume(cls, key: Key, context: Context) -> "Slowness":
        alert = context.alerts.get(key)
        return cls("firing" if alert and alert.state == "firing" else "quiet")

    def adjust(self, ratio: float) -> float:
        """What fires must come halfway back."""
        return (1 + ratio) / 2 if self.state == "firing" else ratio

    def add(self, is_slow: bool, first_step: int | None) -> None:
        before = self.state
        self.streak = self.streak + 1 if is_slow != (before == "firing") else 0
        if self.streak >= _CONFIRMING_BLOCKS:
            self.state, self.streak = "firing" if is_slow else "quiet", 0
        elif before != "firing":
            self.state = "pending" if is_slow else "quiet"
        if before == "quiet":
            self.onset_step = first_step

    def report(
        self,
        key: Key,
        seconds: float,
        step: int | None,
        context: Context,
        describe: Callable[[str], str] | None,
    ) -> Iterator[Finding]:
        """Whatever the alert does not say yet. `describe` takes the words for the onset."""
        alert = context.alerts.get(key)
        if self.state == "quiet":
            if alert:
                yield Finding(key, "quiet", seconds, step)
        elif describe and (alert is None or alert.state != self.state):
            since = "" if self.onset_step is None else f" since step {self.onset_step}"
            figures = {"onset_step": self.onset_step}
            yield Finding(key, self.state, seconds, step, describe(since), figures)
