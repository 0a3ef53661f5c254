"""Which silences are accepted, and which alerts a listing shows as silenced."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.silence_scopes import accept_silence
from stepwatch.alerts.silences import Scope, Silence, mark_silenced, parse_length, save_silence
from stepwatch.errors import BadInputError

LATER = datetime(2100, 1, 1, tzinfo=UTC)
SETTINGS = AlertSettings(sql=[{"name": "GPU-idle", "sql": "SELECT 'j' AS job"}])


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


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("1h", 60), ("1h30m", 90), (" 1 Hour 5 mins ", 65), ("1.5 days", 2160), ("90s", 1.5)],
)
def test_length_is_read_in_short_or_in_words(text, minutes):
    assert parse_length(text) == timedelta(minutes=minutes)


@pytest.mark.parametrize("text", ["", "5", "0h", "-1h", "5ms", "2 months", "1h soon", "999999w"])
def test_anything_else_is_no_length(text):
    with pytest.raises(BadInputError, match="not a length of time"):
        parse_length(text)


def test_sql_rule_is_known_from_the_settings_and_keeps_its_spelling(pipeline):
    for typed in ("GPU-idle", "gpu_idle"):
        silence = Silence(job="j", rule=typed, ends_at=LATER)
        assert accept_silence(pipeline.store, silence, SETTINGS).rule == "GPU-idle"
    with pytest.raises(BadInputError, match="needs a job"):
        accept_silence(pipeline.store, Silence(job=" ", ends_at=LATER), SETTINGS)


def test_silence_for_a_rule_that_is_gone_can_still_be_ended(pipeline):
    stored = save_silence(pipeline.store, Silence(job="j ", rule="gone", ends_at=LATER))
    ended = stored.model_copy(update={"ends_at": stored.created_at})
    accept_silence(pipeline.store, ended, SETTINGS)
    assert pipeline.rows("FROM silences") == [ended.model_dump()]


def test_silences_with_their_own_ids_stay_apart(pipeline):
    for name in ("deploy", "nightly"):
        accept_silence(pipeline.store, Silence(id=name, job="j", ends_at=LATER), SETTINGS)
    assert pipeline.tuples("SELECT id FROM silences ORDER BY id") == [("deploy",), ("nightly",)]
