"""What `stepwatch.query` does around a query on Spark: parameters, the time zone and the guard."""

from datetime import datetime

import stepwatch
from tests.spark.answers import find_difference

# The cluster's own time zone is not UTC.
HOURS = """
    SELECT job, hour(started_at) AS hour, count(*) AS steps FROM steps
    WHERE job = $job AND started_at >= $since AND array_contains($runs, run)
    GROUP BY ALL ORDER BY ALL"""
PARAMS = {"job": "o'clock", "since": datetime.fromisoformat("2027-01-15 08:05"), "runs": ["b", "c"]}


def check_sessions(address):
    """Yields each check's name, and what is wrong or None."""
    expected = stepwatch.query(HOURS, PARAMS, lake=True)
    assert expected.num_rows
    found = stepwatch.query(HOURS.replace("$", ":"), PARAMS, lake=True, spark=address)
    yield "parameters, and hours in UTC", find_difference(expected, found)

    try:
        stepwatch.query("DELETE FROM steps", lake=True, spark=address)
    except stepwatch.StepwatchError as error:
        wrong = None if "Only one SELECT" in str(error) else str(error)
    else:
        wrong = "it was run"
    yield "DELETE is refused", wrong
