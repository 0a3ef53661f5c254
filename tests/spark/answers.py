"""Whether two engines gave the same answer, and whether that answer proves anything."""

import math
from itertools import zip_longest


def list_rows(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def find_difference(expected, found):
    """The first one, in words. Rows are compared in order."""
    if expected.column_names != found.column_names:
        return f"the columns are {found.column_names}, and not {expected.column_names}"
    for number, rows in enumerate(zip_longest(list_rows(expected), list_rows(found)), 1):
        if None in rows or not all(map(_is_same, *rows)):
            return f"row {number} is {rows[1]}, and not {rows[0]}"
    return None


def _is_same(expected, found):
    if type(expected) is not type(found):
        return False
    if isinstance(expected, float):
        # Engines add doubles up in different orders.
        both_nan = math.isnan(expected) and math.isnan(found)
        return both_nan or math.isclose(expected, found, rel_tol=1e-12)
    return expected == found


def find_weakness(answer, shard_jobs):
    """Why a wrong query could give this answer too. `shard_jobs` has the jobs of each shard."""
    if answer.num_rows < 3:
        return f"it has only {answer.num_rows} rows"
    for name, column in zip(answer.column_names, answer.columns, strict=True):
        if column.null_count == answer.num_rows:
            return f"{name} is always NULL"
    if "job" in answer.column_names:
        for shard, jobs in enumerate(shard_jobs):
            if jobs.isdisjoint(answer["job"].to_pylist()):
                return f"it has no job of shard {shard}"
    return None
