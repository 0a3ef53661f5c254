"""A result on the SQL page, in a download, in a spreadsheet, as JSON and from the command."""

import csv
import html
import io
import json
import subprocess
from contextlib import closing
from decimal import Decimal
from xml.etree import ElementTree

import pytest
from fastapi.testclient import TestClient

from stepwatch.cli.options import Format
from stepwatch.cli.output import print_result
from stepwatch.http.app import make_app
from stepwatch.queries.guard import Limits, run_query
from stepwatch.settings import load
from stepwatch.store.database import Store
from stepwatch.web.api.query import query_routes
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.web.dashboard.sql import download
from tests.support.empty_store import ensure_store
from tests.support.programs import need

LIMITS = Limits(60, 1000)
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(Store(ensure_store(tmp_path_factory.mktemp("sql") / "data"))) as store:
        yield store


@pytest.fixture(scope="module")
def web(store):
    pages = Pages(store, LIMITS, lambda: Ingest({}, 0, None))
    app = make_app(load(), [query_routes(store, LIMITS), dashboard_routes(pages)], lambda: None)
    return TestClient(app, "http://localhost")


def refusal(web, sql):
    answer = web.post("/sql.csv", data={"q": sql})
    text = html.unescape(answer.text)
    assert (answer.status_code, f"{sql}</textarea>" in text) == (400, True)
    return text


@pytest.mark.parametrize(
    ("late", "expected"),
    [("error('row 300000 is bad')", "row 300000 is bad"), ("DATE '20000-01-01'", "cannot show")],
)
def test_download_that_fails_late_gives_the_error(web, late, expected):
    sql = f"SELECT CASE WHEN range = 300000 THEN {late} END AS day FROM range(300001)"
    assert expected in refusal(web, sql).partition('id="error"')[2]


def test_download_of_46_billion_rows_meets_its_bound(web):
    sql = "FROM range(3600) a, range(3600) b, range(3600) c"
    assert "more than the 1,048,575 rows" in refusal(web, sql)


def test_download_is_whole_up_to_its_bounds(web, monkeypatch):
    monkeypatch.setattr(download, "MOST_ROWS", 20_000)
    monkeypatch.setattr(download, "MOST_MB", 1)
    assert web.get("/sql.csv", params={"q": "FROM range(20000)"}).text.count("\n") == 20_001
    assert "more than the 20,000 rows" in refusal(web, "FROM range(20001)")
    assert "limit of 1 MiB" in refusal(web, "SELECT repeat('x', 1000) FROM range(2000)")


@pytest.mark.parametrize("sql", ["", " ;", "-- later"])
def test_text_without_a_statement_asks_for_a_query(web, sql):
    assert "write a query" in refusal(web, sql)
    assert "write a query" in web.post("/v1/query", json={"sql": sql}).json()["detail"]


@pytest.mark.parametrize(
    ("digits", "kind"),
    [
        ("12345678901234567.89", "DECIMAL(20, 2)"),
        ("-0.00000000012345678901234567890123456789", "DECIMAL(38, 38)"),
        ("1.23456", "DECIMAL(6, 5)"),
        (str(-(2**127)), "HUGEINT"),
        (str(2**128 - 1), "UHUGEINT"),
        (str(2**64 - 1), "UBIGINT"),
        (str(7**70), "BIGNUM"),
        (str(-(7**70)), "BIGNUM"),
    ],
)
def test_number_keeps_every_digit_everywhere(store, web, capsys, digits, kind):
    sql = f"""SELECT n, [{{'a': n}}, NULL] AS nested, MAP {{n: [n]::{kind}[1]}} AS keyed
              FROM (SELECT ('{digits[:3]}' || '{digits[3:]}')::{kind} AS n)"""
    number = Decimal(digits)
    expected = [number, [{"a": number}, None], {digits: [number]}]
    texts = [digits, f'[{{"a": {digits}}}, null]', f'{{"{digits}": [{digits}]}}']

    def printed(style):
        print_result(run_query(store, sql, {}, LIMITS), style)
        return capsys.readouterr().out

    assert web.post("/v1/query", json={"sql": sql}).json(parse_float=Decimal)["rows"] == [expected]
    [row] = json.loads(printed(Format.JSON), parse_float=Decimal)
    assert list(row.values()) == expected
    for text in (web.get("/sql.csv", params={"q": sql}).text, printed(Format.CSV)):
        assert list(csv.reader(io.StringIO(text)))[1] == texts
    page = html.unescape(web.get("/sql", params={"q": sql}).text)
    assert f'<td class="num">{digits}</td>' in page
    assert all(f">{text}<" in page for text in texts)
    assert printed(Format.TABLE).splitlines()[2] == "  ".join(texts)


def open_in_libreoffice(content, folder):
    """Each cell's type, value and text, with every kind of detection on, as in Excel."""
    (folder / "sheet.csv").write_bytes(content)
    subprocess.run(
        [
            *(need("soffice"), "--headless", f"-env:UserInstallation={(folder / 'user').as_uri()}"),
            "--infilter=CSV:44,34,76,1,,1033,false,true,false,false,false,0,true",
            *("--convert-to", "fods", "--outdir", folder, folder / "sheet.csv"),
        ],
        check=True,
        capture_output=True,
    )
    return [
        [
            (
                cell.get(f"{OFFICE}value-type"),
                cell.get(f"{OFFICE}value"),
                "".join(cell.itertext()).strip(),
            )
            for cell in row
        ]
        for row in ElementTree.parse(folder / "sheet.fods").iter(f"{TABLE}table-row")
    ]


def test_libreoffice_keeps_names_as_written_and_numbers_as_numbers(web, tmp_path):
    quoted = ["007", "1e5", "2024-01-02", "TRUE", "false", "=1+1", "+1", "-007", "@a", "1.10"]
    quoted += ["1,000", "50%", "$5", "1/2", "12:30", "3 PM", "Jan 2", "(5)", "9" * 17]
    quoted += ["2024-01-02T03:04:05"]
    unchanged = ["resnet50", "é 日本", "20240102-ab12", "may", "0", "12", 'a,"b"']
    names = ", ".join(f"'{name}'" for name in quoted + unchanged)
    sql = f"""SELECT unnest([{names}]) AS "007", -7 AS whole, -1.50 AS exact, 1e-7::DOUBLE AS small,
                     DATE '2024-01-02' AS day"""
    head, *rows = open_in_libreoffice(web.get("/sql.csv", params={"q": sql}).content, tmp_path)
    assert head[0] == ("string", None, "'007")
    assert [row[0][2] for row in rows] == [f"'{name}" for name in quoted] + unchanged
    for _, *numbers, day in rows:
        assert [(kind, float(value)) for kind, value, _ in numbers] == [
            ("float", -7),
            ("float", -1.5),
            ("float", 1e-7),
        ]
        assert day[0] == "date"


def test_wide_integers_may_be_null_or_in_a_union_or_in_no_row(web):
    def rows(sql):
        return web.post("/v1/query", json={"sql": sql}).json()["rows"]

    sql = """SELECT n, union_value(a := n), CASE WHEN n > 0 THEN {'a': [n::BIGNUM]} END
             FROM (SELECT unnest([~(0::UHUGEINT), NULL]) AS n)"""
    assert rows(sql) == [[2**128 - 1, 2**128 - 1, {"a": [2**128 - 1]}], [None] * 3]
    assert rows(f"{sql} LIMIT 0") == []
    assert "cast it to text" in refusal(web, "SELECT repeat('9', 77)::BIGNUM")
