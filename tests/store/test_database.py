import weakref

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from stepwatch.store.database import append


def test_open_transaction_does_not_keep_appended_rows(pipeline):
    numbers = np.arange(1000)
    alive = weakref.ref(numbers)
    with pipeline.store.transaction() as db:
        db.execute("CREATE TEMP TABLE numbers (n BIGINT)")
        append(db, "numbers", pa.table({"n": numbers}))
        del numbers
        assert alive() is None
        assert db.execute("SELECT sum(n) FROM numbers").fetchall() == [(499_500,)]


def test_no_setting_can_be_changed(pipeline):
    for setting in ("memory_limit = '1TB'", "enable_external_access = true"):
        with (
            pipeline.store.cursor() as db,
            pytest.raises(duckdb.InvalidInputException, match="locked"),
        ):
            db.execute(f"SET {setting}")
