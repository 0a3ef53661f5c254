"""The attempts at one launch: runs named `NAME-restartN`, and new processes under the same name."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from stepwatch.reports.runs import Query, Run, fetch

_RESTART = "-restart[0-9]+"
_EPOCH = datetime.fromtimestamp(0, UTC)

# A group is workers that ran together. As in the view `runs`, those that began well after all the
# others had ended are a new start. A group's first worker speaks for it.
_GROUPS = f"""
    WITH marked AS (
        SELECT *, status IS NOT NULL AND started_at - INTERVAL 10 MINUTE >
                  max(if(status = 'running', 'infinity', last_seen_at)) OVER (
                      PARTITION BY run ORDER BY started_at, worker
                      ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS is_new
        FROM internal.workers
        WHERE job = $job AND regexp_replace(run, '{_RESTART}', '', 'g') = $launch
    ), numbered AS (
        SELECT *, count(*) FILTER (is_new) OVER (PARTITION BY run ORDER BY started_at) AS number
        FROM marked
    )
    SELECT run, epoch_us(min(started_at)) AS first_us, epoch_us(max(last_seen_at)) AS last_us,
           unnest(arg_min({{'worker': worker, 'status': status, 'worker_us': epoch_us(started_at),
                           'process_us': epoch_us(process_started_at)}},
                          (status IS NULL, length(worker), worker)))
    FROM numbered GROUP BY run, number ORDER BY first_us, run"""

# An earlier process that died has left its start. Of one that ended well there are only its
# steps, the first of which has no gap. Where most steps have none, that says nothing.
_EARLIER_STARTS = """
    WITH died AS (
        SELECT epoch_us(process_started_at) AS at_us, epoch_us(max(last_seen_at)) AS last_us
        FROM internal.deaths
        WHERE job = $job AND run = $run AND worker = $worker AND at_us < $process_us GROUP BY ALL
    ), gapless AS (
        SELECT unnest(list(epoch_us(started_at)) FILTER (gap_ms IS NULL)) AS at_us FROM steps
        WHERE job = $job AND run = $run AND worker = $worker
          AND started_at < make_timestamptz($process_us::BIGINT)
        HAVING 2 * count(gap_ms) >= count(*)
    )
    SELECT at_us, false AS is_step FROM died
    UNION ALL
    SELECT at_us, true FROM gapless
    ANTI JOIN died ON gapless.at_us BETWEEN died.at_us AND died.last_us
    ORDER BY at_us"""

_OUTCOMES = """
    WITH spans AS (
        SELECT unnest($numbers::BIGINT[]) AS number, unnest($runs::VARCHAR[]) AS run,
               unnest($workers::VARCHAR[]) AS worker,
               make_timestamptz(unnest($firsts::BIGINT[])) AS first_at,
               make_timestamptz(unnest($lasts::BIGINT[])) AS last_at
    ), stepped AS (
        SELECT number,
               max(epoch_us(started_at) + coalesce(duration_ms, 0) * 1000)::BIGINT AS step_us,
               coalesce(min(step) FILTER (phase = 'train'), min(step)) AS first_step,
               coalesce(max(step) FILTER (phase = 'train'), max(step)) AS last_step
        FROM (FROM steps WHERE job = $job AND started_at >= make_timestamptz($since::BIGINT))
        JOIN spans USING (run, worker)
        WHERE started_at BETWEEN first_at AND last_at GROUP BY number
    ), died AS (
        SELECT number, epoch_us(max(last_seen_at)) AS died_us,
               arg_min(status, (status <> 'failed', last_seen_at)) AS death,
               arg_min(error, last_seen_at) AS death_error,
               min(out_of_memory) AS out_of_memory
        FROM (FROM internal.deaths WHERE job = $job) JOIN spans USING (run)
        WHERE coalesce(process_started_at, last_seen_at) BETWEEN first_at AND last_at
        GROUP BY number
    )
    SELECT stepped.* EXCLUDE (number), died.* EXCLUDE (number), runs.status, runs.error
    FROM spans LEFT JOIN stepped USING (number) LEFT JOIN died USING (number)
    JOIN (FROM runs WHERE job = $job) AS runs USING (run) ORDER BY number"""


@dataclass(frozen=True)
class Attempt:
    # From 1, in the order in which they began.
    number: int
    run: str
    started_at: datetime
    last_seen_at: datetime
    # Those of its first worker, in training if it trains.
    first_step: int | None
    last_step: int | None
    # A run's status, or `ended` where a later process has overwritten `finished` or `stopped`.
    status: str
    error: str | None
    # The verdict of `worker_died`, if it failed or was lost.
    out_of_memory: str | None

    @property
    def reason(self) -> str | None:
        """Why it ended, in one line."""
        if self.error:
            return self.error.partition("\n")[0]
        return "likely out of memory" if self.out_of_memory == "likely" else None


@dataclass(frozen=True)
class _Span:
    """`last_us` is its end if it is the last of its group, and else just before the next start."""

    run: str
    worker: str
    first_us: int
    last_us: int
    # Only the last of a group has one.
    status: str | None


def find_attempts(query: Query, run: Run, top: int) -> tuple[Attempt, ...]:
    """The latest `top`, oldest first. There are none if it was started only once."""
    groups = fetch(query, _GROUPS, job=run.job, launch=re.sub(_RESTART, "", run.run))
    spans = [span for group in groups for span in _split(query, run.job, group)]
    if len(spans) < 2:
        return ()
    spans.sort(key=lambda span: span.first_us)
    latest = {span.run: span for span in spans}
    shown = dict(list(enumerate(spans, 1))[-top:])
    outcomes = fetch(
        query,
        _OUTCOMES,
        job=run.job,
        numbers=list(shown),
        runs=[span.run for span in shown.values()],
        workers=[span.worker for span in shown.values()],
        firsts=[span.first_us for span in shown.values()],
        lasts=[span.last_us for span in shown.values()],
        since=min(span.first_us for span in shown.values()),
    )
    return tuple(
        _describe(number, span, outcome, is_latest=latest[span.run] is span)
        for (number, span), outcome in zip(shown.items(), outcomes, strict=True)
    )


def _split(query: Query, job: str, group: dict[str, Any]) -> list[_Span]:
    """One span for each process that the group's first worker has had."""
    names = {"run": group["run"], "worker": group["worker"]}
    starts = [group["first_us"]]
    if (process_us := group["process_us"]) is not None and process_us > group["worker_us"]:
        earlier = fetch(query, _EARLIER_STARTS, job=job, **names, process_us=process_us)
        if earlier and (earlier[0]["is_step"] or earlier[0]["at_us"] <= group["worker_us"]):
            del earlier[0]  # That is the process with which the group began.
        starts += [*(row["at_us"] for row in earlier), process_us]
    spans = [_Span(**names, first_us=a, last_us=b - 1, status=None) for a, b in pairwise(starts)]
    status = group["status"] or "finished"
    return [*spans, _Span(**names, first_us=starts[-1], last_us=group["last_us"], status=status)]


def _describe(number: int, span: _Span, outcome: dict[str, Any], is_latest: bool) -> Attempt:
    if is_latest:
        status, error = outcome["status"], outcome["error"]
    else:
        status, error = outcome["death"] or span.status or "ended", outcome["death_error"]
    seen = (span.first_us, outcome["step_us"] or 0, outcome["died_us"] or 0)
    last_us = span.last_us if span.status else min(max(seen), span.last_us)
    return Attempt(
        number,
        span.run,
        _EPOCH + timedelta(microseconds=span.first_us),
        _EPOCH + timedelta(microseconds=last_us),
        outcome["first_step"],
        outcome["last_step"],
        status,
        error,
        outcome["out_of_memory"] if status in ("failed", "lost") else None,
    )
