import csv
import gzip
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwatch.errors import UsageError
from stepwatch.settings import load
from tests.support.programs import DATA

STEP = DATA / "mlp_bfc-train-step1.pb"


def one_line(done):
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line


def test_folder_import_names_bad_files_stores_the_rest_and_repeats_nothing(site, tmp_path):
    folder = tmp_path / "monday"
    folder.mkdir()
    shutil.copy(STEP, folder / "step1.pb")
    (folder / "step2.pb").write_bytes(STEP.read_bytes()[:500])
    done = site.run("import", folder, "--job", "mlp", "--phase", "VAL", status=1)
    assert "step2.pb: it is cut short" in done.stderr
    (folder / "step2.pb").write_bytes(gzip.compress(STEP.read_bytes()))
    site.run("import", folder, "--job", "mlp", "--phase", "infer")
    assert site.sql(
        "SELECT run, phase, step, count(*) n FROM node_stats GROUP BY ALL ORDER BY 3"
    ) == [{"run": "monday", "phase": "infer", "step": step, "n": 86} for step in (1, 2)]


@pytest.mark.parametrize("content", [None, b"", b"hello", STEP.read_bytes()[:999]], ids=range(4))
def test_bad_file_gives_one_line(site, tmp_path, content):
    if content is not None:
        (tmp_path / "bad.pb").write_bytes(content)
    assert "bad.pb: " in one_line(site.run("import", "bad.pb", "--job", "j", status=1))


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_unreachable_broker_gives_one_line(site, closed_port):
    def fail(command):
        flags = ["--kafka", closed_port, "--data", site.folder / str(hash(command))]
        return one_line(site.run(*command, *flags, status=1))

    commands = [("import", STEP, "--job", "j"), ("consumer", "--drain")]
    commands += [(name, "--http", "127.0.0.1:0") for name in ("serve", "gateway", "consumer")]
    with ThreadPoolExecutor() as pool:
        for line in pool.map(fail, commands):
            assert f"cannot reach Kafka at {closed_port}" in line


def test_unreachable_server_gives_one_line(site, closed_port):
    assert closed_port in one_line(site.run("watch", "--grpc", closed_port, status=1))
    line = one_line(site.run("sql", "SELECT 1", "--url", f"http://{closed_port}", status=1))
    assert line == f"stepwatch: cannot reach Stepwatch at http://{closed_port}: Connection refused"


@pytest.mark.parametrize("command", ["serve", "gateway", "consumer", "demo"])
def test_taken_port_gives_one_line(site, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        line = one_line(site.run(command, "--http", address, status=1))
    assert line == f"stepwatch: cannot listen on {address}: Address already in use"


@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_taken_tfdbg_port_gives_one_line(site, command):
    address = site.start("gateway").grpc
    line = one_line(site.run(command, "--http", "127.0.0.1:0", "--grpc", address, status=1))
    assert line == f"stepwatch: cannot listen on {address}: Address already in use"


def test_second_server_on_a_folder_names_the_first(site):
    first = site.start()
    assert first.url in one_line(site.run("serve", "--http", "127.0.0.1:0", status=1))


def test_wrong_usage_exits_2_and_a_wrong_query_1(site):
    assert "'x' is not a phase" in one_line(
        site.run("import", STEP, "--job=j", "--phase=x", status=2)
    )
    assert "not HOST:PORT" in one_line(site.run("serve", "--http", "6063", status=2))
    assert "stpes" in one_line(site.run("sql", "FROM stpes", status=1))


def test_commands_at_once_take_turns_with_the_folder(site):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: site.run("import", STEP, "--job", job), "abc"))
    assert site.sql("SELECT job FROM runs ORDER BY job") == [{"job": job} for job in "abc"]


def test_users_text_stays_text_in_every_format(site):
    job = '=cmd|"x", [bold]\x1b[2J\n\'é'
    site.run("import", STEP, "--job", job)
    query = "SELECT job, -1 AS n, '-1' AS n, NULL AS nothing FROM runs"
    assert site.sql(query) == [{"job": job, "n": -1, "n_1": "-1", "nothing": None}]
    table = site.run("sql", query).stdout
    assert '=cmd|"x", [bold]\\x1b[2J\\n\'é' in table
    text = site.run("sql", "-", "--format", "csv", input=query).stdout
    assert list(csv.reader(text.splitlines(keepends=True)))[1] == [f"'{job}", "-1", "-1", ""]


def test_table_is_cut_and_says_so_but_json_and_csv_are_whole(site):
    def run(style):
        return site.run(
            "sql", "FROM range(9)", "--format", style, env={"STEPWATCH_QUERY_ROWS": "3"}
        )

    table = run("table")
    assert [word for word in table.stdout.split() if word.isdigit()] == ["0", "1", "2"]
    assert "cut at the limit of 3 rows" in table.stderr
    assert len(json.loads(run("json").stdout)) == 9
    assert run("csv").stdout.split() == ["range", *"012345678"]


def test_flag_beats_variable_beats_file(tmp_path, monkeypatch):
    (tmp_path / "stepwatch.toml").write_text("query_rows = 1\nquery_seconds = 1\nurl = 'http://a'")
    monkeypatch.setenv("STEPWATCH_QUERY_ROWS", "2")
    assert (load().query_rows, load().query_seconds, load(query_rows=3).query_rows) == (2, 1, 3)
    assert (load().url, load(data=tmp_path).url) == ("http://a", None)


@pytest.mark.parametrize(
    ("text", "reason"),
    [("kafak = 'x'", "no setting named kafak"), ("query_rows = 0", "query_rows"), ("=", "TOML")],
)
def test_wrong_settings_are_named(tmp_path, text, reason):
    (tmp_path / "stepwatch.toml").write_text(text)
    with pytest.raises(UsageError, match=reason):
        load()


def test_commands_that_open_a_store_do_not_load_the_web_framework():
    script = "import sys, stepwatch.access.connect; assert 'fastapi' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
