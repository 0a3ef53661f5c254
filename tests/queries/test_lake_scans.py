"""A filter that is pushed into a Delta table keeps the rows that DuckDB itself would keep."""

import itertools
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

from stepwatch.queries.process.lake_scans import LakeTable
from stepwatch.queries.process.scans import register

MOMENT = datetime(2030, 1, 1, 0, 0, 0, 123456, UTC)
VALUES = {
    "name": ["", "a" * 100 + "y", "a" * 100 + "z", None, "it's", "\U0010ffff" * 40],
    "step": [-1, 2**62, 2**62 + 1, None, 0, 0],
    "value": [1.0, math.nan, -math.inf, None, 5.0, math.inf],
    "moment": [None, *(MOMENT + timedelta(microseconds=n) for n in range(5))],
    "traced": [True, True, None, None, False, True],
    "ptr": [Decimal(2**64 - n) for n in range(1, 7)],
}


def connect(folder):
    db, delta = duckdb.connect(config={"threads": 1}), DeltaTable(folder)
    register(db, "lake", LakeTable(delta.to_pyarrow_dataset(), delta.count()))
    return db


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    rows = pa.table(VALUES | {"id": range(6)})
    # The first file is from before most columns were added, and the last has three row groups.
    parts = [rows.select(["id", "step"]), rows[:2], rows[2:4], rows[3:4], rows[4:], rows]
    pairs = WriterProperties(max_row_group_size=2)
    for part in parts:
        write_deltalake(folder, part, mode="append", schema_mode="merge", writer_properties=pairs)
    with connect(folder) as db:
        db.register("whole", pa.concat_tables(parts, promote_options="default"))
        db.execute("CREATE TABLE plain AS FROM whole")
        yield db


@pytest.mark.parametrize("column", VALUES)
def test_filter_keeps_the_same_rows_as_on_a_plain_table(db, column):
    forms = ["{} = $v", "{} < $v", "{} >= $v", "{} != $v", "{} NOT IN ($v, $v)"]
    forms += ["{0} IS NULL OR {0} > $v", "{0} IS NOT NULL AND {0} <= $v"]
    for form, value in itertools.product(forms, VALUES[column]):
        sql = f"SELECT id FROM {{}} WHERE {form.format(column)} ORDER BY id"
        lake, plain = (
            db.execute(sql.format(t), {"v": value}).fetchall() for t in ("lake", "plain")
        )
        assert lake == plain, (form, value)


def test_file_that_lacks_every_wanted_column_still_has_its_rows(db):
    assert db.sql("SELECT count(*), count(name) FROM lake").fetchall() == [(19, 10)]


def test_columns_and_row_groups_that_are_not_wanted_are_not_decoded(tmp_path):
    rows = pa.table({"step": range(4000), "name": [f"name-{n}" for n in range(4000)]})
    write_deltalake(tmp_path, rows, writer_properties=WriterProperties(max_row_group_size=1000))
    [path] = tmp_path.glob("*.parquet")
    damaged = pq.read_metadata(path).row_group(0).column(1)
    with path.open("r+b") as file:
        file.seek(damaged.data_page_offset)
        file.write(b"\xff" * 64)
    with connect(tmp_path) as db:
        assert db.sql("SELECT sum(step) FROM lake").fetchall() == [(sum(range(4000)),)]
        assert db.sql("SELECT name FROM lake WHERE step = 3000").fetchall() == [("name-3000",)]
        with pytest.raises(duckdb.Error):
            db.sql("SELECT name FROM lake WHERE step = 3").fetchall()
