"""When a series can rest, and when many that rest need no closer look.

A rise takes 200 steps to fire, so a dense series with none in sight can wait.
"""

import numpy as np

from stepwatch.alerts.findings import Bools, Floats
from stepwatch.alerts.growth.curves import LEAST_STRAIGHTNESS, screen, screen_together
from stepwatch.alerts.growth.history import BUCKET_POINTS, PHASE, History
from stepwatch.alerts.growth.teeth import may_have_teeth

# A calm series is looked at only when the next scale after these gains a bucket.
RESTING_SCALES = 2
# A curve this straight may pass the screen soon.
STIRRING_STRAIGHTNESS = 0.45


def is_calm(history: History) -> bool:
    fine = history.scales[:RESTING_SCALES]
    is_stirring = (screen(buckets, STIRRING_STRAIGHTNESS) for buckets in fine)
    return not _is_sparse(fine[0].positions) and not any(is_stirring)


def find_doubtful(stacked: History, scales: int) -> Bools:
    """The others have no teeth, are calm, and show no rise in so many scales."""
    doubtful = _is_sparse(stacked.scales[0].positions)
    for buckets in stacked.scales[:RESTING_SCALES]:
        doubtful |= may_have_teeth(buckets.sizes[PHASE])
        doubtful |= screen_together(buckets, STIRRING_STRAIGHTNESS)
    for buckets in stacked.scales[RESTING_SCALES:scales]:
        doubtful |= screen_together(buckets, LEAST_STRAIGHTNESS)
    return doubtful


def _is_sparse(positions: Floats) -> Bools:
    spans = positions[..., -1] - positions[..., 0]
    return np.asarray(spans >= 2 * BUCKET_POINTS * positions.shape[-1])
