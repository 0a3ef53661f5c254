"""Which alerts a listing shows as silenced."""

import pyarrow as pa
import pytest

from stepwatch.alerts.silences import Scope, mark_silenced


@pytest.mark.parametrize(
    ("scope", "marked"),
    [
        (Scope("sweep[3]", "*", "*", "*"), [0, 1, 2]),
        (Scope("sweep?3?", "run", "memory_*", "*"), [0]),
        (Scope("*", "*", "*", "0"), [0, 2]),
        (Scope("*", "other", "*", "*"), []),
    ],
)
def test_open_alerts_are_marked_by_exact_name_or_glob(scope, marked):
    rows = [
        ("firing", "sweep[3]", "run", "memory_growth", "0"),
        ("pending", "sweep[3]", "run", "non_finite", None),
        ("firing", "sweep3", "run", "memory_growth", "0"),
        ("resolved", "sweep[3]", "run", "memory_growth", "0"),
    ]
    alerts = pa.table(list(zip(*rows, strict=True)), ["state", "job", "run", "rule", "worker"])
    expected = [row[0] + " (silenced)" * (n in marked) for n, row in enumerate(rows)]
    assert mark_silenced(alerts, [scope])["state"].to_pylist() == expected
