import math
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.spark.answers import find_difference, find_weakness

COLUMNS = {"job": ["a", "b", "c"], "ms": [0.3, math.nan, None], "steps": [1, 2, 3]}
ANSWER = pa.table(COLUMNS)


def test_answers_may_differ_by_the_order_of_a_sum():
    found = pa.table(COLUMNS | {"ms": [0.1 + 0.2, math.nan, None]})
    assert find_difference(ANSWER, found) is None


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (ANSWER.rename_columns(["job", "ms", "count"]), "the columns are"),
        (ANSWER.take([0, 2, 1]), "row 2 is"),
        (ANSWER.slice(0, 2), "row 3 is None"),
        (ANSWER.take([0, 1, 2, 2]), "row 4 is"),
        (pa.table(COLUMNS | {"ms": [0.3000001, math.nan, None]}), "row 1 is"),
        (pa.table(COLUMNS | {"ms": [0.3, None, None]}), "row 2 is"),
        (pa.table(COLUMNS | {"steps": [Decimal(n) for n in (1, 2, 3)]}), "row 1 is"),
    ],
)
def test_any_other_difference_is_named(found, words):
    assert find_difference(ANSWER, found).startswith(words)


def test_answer_is_weak_if_short_or_without_a_column_or_a_shard():
    shards = [{"a"}, {"b", "c"}]
    assert find_weakness(ANSWER, shards) is None
    assert find_weakness(ANSWER.slice(1), shards) == "it has only 2 rows"
    assert find_weakness(ANSWER.take([2, 2, 2]), shards) == "ms is always NULL"
    assert find_weakness(ANSWER.take([0, 0, 0]), shards) == "it has no job of shard 1"
