"""Spark reads every column of an export, and answers a question from it as DuckDB does."""

import json
from contextlib import ExitStack

import duckdb
from pyspark.sql import SparkSession

from stepwatch.store.export import MANIFEST
from stepwatch.web.cookbook import read_cookbook, read_spark_queries
from tests.spark.answers import find_difference

QUESTION = "op_time"


def check_export(export, address):
    """Yields each check's name, and what is wrong or None."""
    tables = json.loads((export / MANIFEST).read_text())["tables"]
    with ExitStack() as stack:
        spark = SparkSession.builder.remote(address).create()
        stack.callback(spark.stop)
        db = stack.enter_context(duckdb.connect())
        miscounts = []
        for table, entry in tables.items():
            frame = spark.read.parquet(str(export / table))
            frame.createOrReplaceTempView(table)
            # A plain count would be answered without decoding any column.
            [(rows,)] = frame.selectExpr("count_if(length(to_json(struct(*))) > 0)").collect()
            if rows != entry["rows"]:
                miscounts.append(f"Spark read {rows} rows of {table}, and not {entry['rows']}")
            db.read_parquet(str(export / table / "*.parquet")).create_view(table)
        yield f"export: {len(tables)} tables", "; ".join(miscounts) or None

        if not tables.get("ops", {}).get("rows"):
            print(f"The export has no traces, so {QUESTION} is not asked.")
            return
        [sql] = [recipe.sql for recipe in read_cookbook() if recipe.name == QUESTION]
        found = spark.sql(read_spark_queries()[QUESTION]).toArrow()
        yield f"export: {QUESTION}", find_difference(db.sql(sql).to_arrow_table(), found)
