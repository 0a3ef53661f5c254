"""What was acknowledged, and the check of a store against it."""

import hashlib
import threading
from collections import Counter, defaultdict

from tests.faults.recompute import ROLLUPS, same_figures

_STEP = "run, worker, epoch_us(started_at), step"
COLUMNS = {
    "steps": f"{_STEP}, duration_ms, traced",
    "step_memory": f"{_STEP}, peak_bytes, held_bytes",
    "node_stats": f"{_STEP}, node_name, length(timeline_label)",
    "ops": f"{_STEP}, op_type, duration_ns / 1e6",
    "operations": f"{_STEP}, operation, duration_ms",
    "debug_tensors": f"{_STEP}, node, mean",
}
_COUNTS = " UNION ALL ".join(f"SELECT '{t}', job, count(*) FROM {t} GROUP BY job" for t in COLUMNS)
_LETTERS = "SELECT topic, partition, position, md5(bytes) FROM dead_letters"


class MismatchError(AssertionError):
    """The store does not hold what the ledger says."""


def digest(value):
    return hashlib.md5(value).hexdigest()


def compare(what, stored, expected):
    stored, expected = Counter(stored), Counter(expected)
    for verdict, rows in (("lost", expected - stored), ("extra", stored - expected)):
        if rows:
            raise MismatchError(f"{what}: {rows.total()} {verdict}, such as {list(rows)[:3]}")


class Ledger:
    """Publishers write from their threads. Check it only while they rest."""

    def __init__(self):
        self._lock = threading.Lock()
        self._rows = defaultdict(lambda: defaultdict(list))
        self._rollups = defaultdict(dict)
        self._letters = []
        self._doubtful = Counter()
        self.sent = Counter()

    def acknowledge(self, parcel, position):
        with self._lock:
            self._rollups.pop(parcel.job, None)
            self.sent["envelopes"] += 1
            self.sent["envelopes in parts"] += parcel.in_parts
            for table, rows in parcel.rows.items():
                self._rows[parcel.job][table] += rows
            if parcel.is_bad:
                self.expect_letter(position, parcel.body)

    def note_failure(self, parcel):
        """It may be on the topic all the same, and every copy of a bad envelope is a letter."""
        with self._lock:
            self.sent["attempts without an acknowledgement"] += 1
            if parcel.is_bad:
                self._doubtful[digest(parcel.body)] += 1

    def note(self, what):
        with self._lock:
            self.sent[what] += 1

    def forget_run(self, job, run):
        with self._lock:
            self._rollups.pop(job, None)
            for rows in self._rows[job].values():
                self.sent["rows deleted with their run"] += sum(row[0] == run for row in rows)
                rows[:] = [row for row in rows if row[0] != run]

    def expect_letter(self, position, value):
        self._letters.append((*position, digest(value)))

    def totals(self):
        rows = {t: sum(len(tables[t]) for tables in self._rows.values()) for t in COLUMNS}
        return {**self.sent, **rows, "dead_letters": len(self._letters)}

    def check(self, query, jobs=None):
        """Every row and rollup of these jobs, or of all; every job's counts; every dead letter."""
        for job in jobs or list(self._rows):
            rows = self._rows[job]
            for table, columns in COLUMNS.items():
                stored = query(f"SELECT {columns} FROM {table} WHERE job = '{job}'")
                compare(f"{table} of {job}", stored, rows[table])
            for table, (columns, recompute) in ROLLUPS.items():
                stored = query(f"SELECT {columns} FROM {table} WHERE job = '{job}'")
                _compare_rollup(f"{table} of {job}", stored, self._recompute(job, recompute))
        counts = [
            (table, job, len(rows))
            for job, tables in self._rows.items()
            for table, rows in tables.items()
            if rows
        ]
        compare("row counts", query(_COUNTS), counts)
        self._check_letters(query(_LETTERS))

    def _recompute(self, job, recompute):
        known = self._rollups[job]
        if recompute not in known:
            known[recompute] = recompute(self._rows[job])
        return known[recompute]

    def _check_letters(self, stored):
        unasked = set(stored) - set(self._letters)
        compare("dead_letters", stored, [*self._letters, *unasked])
        if excess := Counter(letter[-1] for letter in unasked) - self._doubtful:
            letters = [letter for letter in unasked if letter[-1] in excess]
            raise MismatchError(f"dead_letters: {len(letters)} never sent, such as {letters[:3]}")


def _compare_rollup(what, stored, expected):
    width = len(next(iter(expected), ()))
    compare(what, [row[:width] for row in stored], list(expected))
    for row in stored:
        if not same_figures(row[width:], figures := expected[row[:width]]):
            raise MismatchError(f"{what}: wrong figures in {row}, which should be {figures}")
