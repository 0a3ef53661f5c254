from stepwatch.queries.process.rewind import rewind
from tests.support.history import START

UNTIMED = {"graph_nodes", "op_sources", "source_files", "tracebacks"}


def test_every_table_whose_rows_have_a_time_is_rewound(pipeline):
    tables = {name for (name,) in pipeline.tuples("SHOW TABLES")}
    with pipeline.store.cursor() as db:
        rewind(db, START)
        views = db.execute("SELECT view_name FROM duckdb_views() WHERE temporary AND NOT internal")
        assert {name for (name,) in views.fetchall()} == tables - UNTIMED
