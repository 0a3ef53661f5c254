"""Runs a cookbook question with Spark on an export, and holds the answer against DuckDB's.

It uses the export in the folder that it is given, or else makes one from the tests' traces.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
from pyspark.sql import SparkSession

from stepwatch.store.export import MANIFEST
from stepwatch.web.cookbook import read_cookbook

TRACES = Path(__file__).parents[1] / "tests" / "data"
QUESTION = "op_time"


def make_export(scratch: Path) -> Path:
    env = {name: value for name, value in os.environ.items() if not name.startswith("STEPWATCH_")}
    imports = [["import", path, "--job", path.stem] for path in sorted(TRACES.glob("*-train-*.pb"))]
    for arguments in [*imports, ["export", "export"]]:
        command = [sys.executable, "-m", "stepwatch", *arguments, "--data", "data"]
        subprocess.run(command, cwd=scratch, env=env, check=True, stdout=subprocess.DEVNULL)
    return scratch / "export"


def check(spark: SparkSession, export: Path) -> None:
    tables = json.loads((export / MANIFEST).read_text())["tables"]
    for table, entry in tables.items():
        frame = spark.read.parquet(str(export / table))
        frame.createOrReplaceTempView(table)
        # A plain count would be answered without decoding any column.
        [(rows,)] = frame.selectExpr("count_if(length(to_json(struct(*))) > 0)").collect()
        if rows != entry["rows"]:
            sys.exit(f"Spark read {rows} rows of {table}, and the export has {entry['rows']}")
        duckdb.read_parquet(str(export / table / "*.parquet")).create_view(table)

    [recipe] = [recipe for recipe in read_cookbook() if recipe.name == QUESTION]
    answer = spark.sql(recipe.sql)
    print(recipe.title)
    answer.show(truncate=False)
    expected = duckdb.sql(recipe.sql).fetchall()
    if not expected:
        sys.exit("the export has no traces to ask about")
    if [tuple(row) for row in answer.collect()] != expected:
        sys.exit(f"DuckDB answers otherwise: {expected}")
    print(f"Spark {spark.version} read {len(tables)} tables, and its answer is DuckDB's.")


def main() -> None:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(sys.argv[1]).absolute() if sys.argv[1:] else make_export(Path(scratch))
        with (
            SparkSession.builder.master("local[2]")
            .config("spark.driver.host", "127.0.0.1")
            .config("spark.driver.bindAddress", "127.0.0.1")
            .config("spark.ui.enabled", "false")
            .config("spark.ui.showConsoleProgress", "false")
            .config("spark.sql.warehouse.dir", f"{scratch}/warehouse")
            .getOrCreate()
        ) as spark:
            check(spark, export)


if __name__ == "__main__":
    main()
