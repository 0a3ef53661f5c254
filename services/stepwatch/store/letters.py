"""Reads dead letters in groups, since joining the pieces of all at once takes too much memory."""

from collections.abc import Iterable, Mapping

# Each row counts for something beside its bytes.
LETTER_GROUPS = """
    SELECT min(letter) AS first, max(letter) AS last
    FROM (SELECT letter, sum(size_bytes + 256) OVER (ORDER BY letter) AS total
          FROM internal.letters WHERE {condition})
    GROUP BY total // (16 << 20) ORDER BY first"""
_IN_GROUP = """
    WITH dead_letters AS (
        SELECT * EXCLUDE (letter) FROM internal.whole_letters
        WHERE letter BETWEEN {first} AND {last})"""


def split_query(sql: str, groups: Iterable[Mapping[str, int]]) -> list[str]:
    """A plain query of `dead_letters` as one for each row of `LETTER_GROUPS`."""
    return [f"{_IN_GROUP.format_map(group)} {sql}" for group in groups] or [sql]
