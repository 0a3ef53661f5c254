import decimal
import gzip
import io
import json

import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers.content import open_content
from stepwatch.importers.traces.chrome_json import ChromeTrace, to_nanos

EVENTS = [{"name": 'é "}, \\', "ts": -12, "args": {"ok": True, "dims": [[1], None]}}, {"ts": 2}]


class Trickle(io.BytesIO):
    def read(self, size):
        return super().read(1)


def read(content, kind=io.BytesIO):
    trace = ChromeTrace(kind(content.encode() if isinstance(content, str) else content))
    return list(trace.events()), trace.header


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_keys_before_and_after_the_events_are_kept(encoding, kind):
    document = {"base": 10**18, "traceEvents": EVENTS, "info": {"rank": 3}}
    content = json.dumps(document, indent=1, ensure_ascii=False).encode(encoding)
    assert read(content, kind) == (EVENTS, {"base": 10**18, "info": {"rank": 3}})


@pytest.mark.parametrize("ending", ["]", ",]", "", ",\n"])
def test_bare_list_may_stay_open(ending):
    assert read(json.dumps(EVENTS)[:-1] + ending) == (EVENTS, {})


def test_events_come_before_the_file_is_read_to_its_end():
    events = EVENTS * 20_000 + [{"name": "long" * 100_000}]
    file = io.BytesIO(json.dumps(events).encode())
    stream = ChromeTrace(file).events()
    assert next(stream) == events[0]
    assert file.tell() < 200_000
    assert list(stream) == events[1:]


def test_numbers_lose_nothing_whatever_the_decimal_context():
    with decimal.localcontext(prec=3):
        [event], _ = read('[{"ts": 1700000000123456.789, "id": 18446744073709551617}]')
        assert to_nanos(event["ts"]) == 1700000000123456789
    assert event["id"] == 2**64 + 1


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize(
    "name", [r"C:\Users\me\x.py(3): f", "dir\\", 'say "hi"', 'x["a"], "b"', '{"k": "v"} z', '"']
)
def test_unescaped_names_are_repaired(name, kind):
    events = f'{{"name": "{name}", "ts": 1}}, {{"ts": 2, "args": {{"a": "\\n", "b": "{name}"}}}}'
    assert read(f'{{"traceEvents": [{events}]}}', kind)[0] == [
        {"name": name, "ts": 1},
        {"ts": 2, "args": {"a": "\n", "b": name}},
    ]


def test_windows_path_outside_the_events_is_repaired():
    _, header = read(r'{"traceEvents": [], "traceName": "C:\logs\a.json"}')
    assert header == {"traceName": r"C:\logs\a.json"}


def test_file_cut_anywhere_says_so():
    content = json.dumps({"base": 123, "traceEvents": EVENTS, "name": "x"})
    for length in range(1, len(content)):
        with pytest.raises(BadInputError, match="cut short"):
            read(content[:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "empty"),
        (b"\x08\x01\xff\xfe", "not a Chrome trace"),
        ('{"devStats": []}', "not a Chrome trace"),
        ('[{"ts": 1}, {"ts": 2', "cut short in the middle of an event"),
        ("[1]", "expected an event"),
        ('[{},\n{"name": "a" "ts": 1, "cat": "b"}]', "wrong on line 2"),
        ("[] []", "more follows"),
        pytest.param('[{"a": ' + "[" * 100_000, "nested too deeply", id="deep"),
        ('[{"a": 1e99999999999999999999}]', "too large"),
    ],
)
def test_bad_input_names_its_cause(content, cause):
    with pytest.raises(BadInputError, match=cause):
        read(content)


def test_gzip_that_is_cut_long_after_its_head_is_bad_input(tmp_path):
    path = tmp_path / "trace.json.gz"
    path.write_bytes(gzip.compress(json.dumps([{"name": "n" * 1000}] * 2000).encode())[:-12])
    with open_content(path) as content, pytest.raises(BadInputError, match="gzip data is cut"):
        list(ChromeTrace(content).events())
