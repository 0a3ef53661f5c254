"""One traced step in Chrome's trace format, which Perfetto opens."""

import heapq
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from stepwatch.errors import BadInputError
from stepwatch.queries.guard import run_fixed_query
from stepwatch.web.dashboard.pages import Pages

_Row = dict[str, Any]
# Ops with their starts, counted from the step's first op.
_Track = list[tuple[int, _Row]]

_STEP = "job = $job AND run = $run AND worker = $worker AND step_id = $step_id"
_TRACED = f"""
    SELECT min(phase) AS phase, min(step) AS step, min(started_at) AS since,
           max(started_at) AS until
    FROM internal.all_traces WHERE {_STEP} HAVING count(*) > 0"""
# Of two ops with the same start and end, the outer one has no time of its own. Ops whose starts are
# unknown are laid end to end, where their totals would count nested work twice.
_OPS = f"""
    SELECT coalesce(nullif(device, ''), 'unknown device') AS device, lane, thread, node, op_type,
           start_ns, allocated_bytes,
           greatest(duration_ns, if(start_ns IS NULL, 0, op.total_ns), 0) AS total_ns
    FROM internal.all_ops AS op WHERE {_STEP} AND started_at BETWEEN $since AND $until
    ORDER BY 1, list_position(['host', 'kernel', 'copy'], lane), lane, thread, start_ns,
             total_ns DESC, duration_ns, node"""


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/trace")
    def download_trace(
        job: str, run: str, worker: str, step_id: Annotated[int, Query(ge=-(2**63), lt=2**63)]
    ) -> Response:
        key = {"job": job, "run": run, "worker": worker, "step_id": step_id}
        found = pages.rows(_TRACED, **key)
        if not found:
            raise BadInputError(
                f"worker {worker!r} of {job}/{run} has no trace of that step; "
                "retention may have deleted it"
            )
        [step] = found
        span = {"since": step.pop("since"), "until": step.pop("until")}
        # A large graph has more ops than a query may return.
        every_row = replace(pages.limits, rows=sys.maxsize)
        ops = run_fixed_query(pages.store, _OPS, key | span, every_row).table.to_pylist()
        number = step_id if step["step"] is None else step["step"]
        names = (re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:50] for name in (job, run, worker))
        file_name = f"trace-{'-'.join(names)}-step-{number}.json"
        headers = {
            "Content-Disposition": f'attachment; filename="{file_name}"',
            "X-Content-Type-Options": "nosniff",
        }
        about = key | step | {"step_id": str(step_id)}
        return Response(_write_trace(ops, about), 200, headers, "application/json")


def _write_trace(ops: list[_Row], about: _Row) -> str:
    """Times are microseconds from the first op: a double cannot hold nanoseconds since 1970."""
    origin_ns = min((op["start_ns"] for op in ops if op["start_ns"] is not None), default=0)
    trace = {
        "traceEvents": list(_list_events(ops, origin_ns)),
        "displayTimeUnit": "ns",
        "otherData": about | {"origin_ns": str(origin_ns)},
    }
    return json.dumps(trace, separators=(",", ":"))


def _list_events(ops: list[_Row], origin_ns: int) -> Iterator[_Row]:
    # Perfetto takes a thread whose id is a process's for its main one, so no id is used twice.
    ids = count(1)
    for device, on_device in groupby(ops, lambda op: op["device"]):
        pid = next(ids)
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}}
        for lane, in_lane in groupby(on_device, lambda op: op["lane"]):
            tracks = (
                track
                for thread, in_thread in groupby(in_lane, lambda op: op["thread"])
                for track in (_spread if thread is None else _nest)(in_thread, origin_ns)
            )
            for number, track in enumerate(tracks, 1):
                place = {"pid": pid, "tid": next(ids)}
                name = lane if number == 1 else f"{lane} ({number})"
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
                yield from (_describe(op, start_ns) | place for start_ns, op in track)


def _nest(ops: Iterable[_Row], origin_ns: int) -> list[_Track]:
    """One thread's ops in order of start, the longest first. Those that nest share a track.

    Perfetto cannot draw an op that begins inside another and ends after it, so such ops are
    spread over further tracks.
    """
    track: _Track = []
    others = []
    open_ends: list[int] = []
    for op in ops:
        if op["start_ns"] is None:
            others.append(op)
            continue
        while open_ends and open_ends[-1] <= op["start_ns"]:
            open_ends.pop()
        end_ns = op["start_ns"] + op["total_ns"]
        if open_ends and end_ns > open_ends[-1]:
            others.append(op)
        else:
            open_ends.append(end_ns)
            track.append((op["start_ns"] - origin_ns, op))
    return [each for each in (track, *_spread(others, origin_ns)) if each]


def _spread(ops: Iterable[_Row], origin_ns: int) -> list[_Track]:
    """Ops in order of start, on the fewest tracks on which none overlap, with relative starts.

    Those whose start is unknown come last, and are laid end to end after the others.
    """
    tracks: list[_Track] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    latest_ns = 0
    for op in ops:
        start_ns = latest_ns if op["start_ns"] is None else op["start_ns"] - origin_ns
        while busy and busy[0][0] <= start_ns:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        track = heapq.heappop(free)
        tracks[track].append((start_ns, op))
        end_ns = start_ns + op["total_ns"]
        heapq.heappush(busy, (end_ns, track))
        latest_ns = max(latest_ns, end_ns)
    return tracks


def _describe(op: _Row, start_ns: int) -> _Row:
    args = {name: op[name] for name in ("op_type", "allocated_bytes") if op[name] is not None}
    if op["start_ns"] is None:
        args["note"] = "Its start was not recorded, so its place here is made up."
    return {
        "ph": "X",
        "name": op["node"] or op["op_type"] or "unnamed",
        "cat": op["lane"],
        "ts": start_ns / 1000,
        "dur": op["total_ns"] / 1000,
        "args": args,
    }
