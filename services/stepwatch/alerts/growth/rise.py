"""A rise that may be a leak."""

from dataclasses import dataclass

from stepwatch.alerts.growth.curves import Curve

WARM_UP_STEPS = 125
LEAST_SPAN_STEPS = 200


@dataclass(frozen=True, slots=True)
class Rise:
    """A rise of one curve, from position `start` to `end`, in a series that `began` earlier.

    Its strength is the evidence for a leak over what its context demands. It is ripe once it has
    lasted long enough to be judged, and slowing if memory rose faster just before it.
    """

    curve: Curve
    scale: int
    began: float
    start: float
    end: float
    bytes_per_step: float
    rate_error_share: float
    misfit: float
    stairs: int
    strength: float
    ripe: bool
    slowing: bool

    @property
    def span(self) -> float:
        return self.end - self.start
