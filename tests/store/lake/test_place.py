import sys

import pytest

from stepwatch.errors import BadInputError, UnavailableError, UsageError
from stepwatch.store.lake.place import Place


@pytest.mark.parametrize(
    ("lake", "reason"),
    [
        ("s3://key:hunter2@bucket/lake", "no credentials"),
        ("s3://key:hun/ter2@bucket/lake", "no credentials"),
        ("az://container/lake?sig=hunter2", "no credentials"),
        ("ftp://hunter2@host/lake", "use a folder"),
        ("s3:///lake", "use a folder"),
        (" ", "empty"),
        ("/lakes/a%41", "misread"),
    ],
)
def test_bad_value_is_refused_without_being_shown(lake, reason):
    with pytest.raises(UsageError, match=reason) as refused:
        Place(lake)
    assert "ter2" not in str(refused.value)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=r"pip install 'stepwatch\[lake\]'"):
        Place("lake")


def test_failure_is_one_line_without_what_the_server_repeated(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    answer = "GET http://a:b@127.0.0.1/x?sig=1 with hunter2\n403: <Code>Denied</Code><Key>k</Key>"
    with pytest.raises(UnavailableError) as failed, Place("s3://bucket/lake/").explained():
        raise OSError(answer)
    assert str(failed.value) == (
        "cannot use the lake at s3://bucket/lake: GET http://127.0.0.1/x with *** 403: Denied"
    )
    assert failed.value.__suppress_context__


def test_damaged_status_is_named(tmp_path):
    (tmp_path / "status").mkdir()
    (tmp_path / "status" / "shard-2.json").write_text("[]")
    with pytest.raises(BadInputError, match=r"shard-2\.json is not a shard's status"):
        Place(str(tmp_path)).read_statuses()
