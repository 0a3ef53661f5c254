"""A running server, as a command sees it."""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.silences import Silence
from stepwatch.client.delivery.http import Body, GatewayPublisher, Reply, Server
from stepwatch.client.delivery.retry import with_retries
from stepwatch.consumer.dead_letters import Replayed
from stepwatch.errors import StepwatchError, UnavailableError
from stepwatch.queries.guard import Result
from stepwatch.store.backup import TAR
from stepwatch.store.render import ARROW
from stepwatch.topics.contract import Partition, Position, Publisher
from stepwatch.web.api.status import Status
from stepwatch.wire.ipc import stream_query
from stepwatch.wire.params import encode_params

_PROBE_SECONDS = 3


class RemoteAccess:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._url = url
        self._token = token
        # The server limits a query's time, so this side does not.
        self.server = Server(url, timeout_seconds=None, token=token)

    def answers(self) -> bool:
        probe = Server(self._url, _PROBE_SECONDS)
        try:
            return b"stepwatch" in probe.request("GET", "/healthz").body
        except StepwatchError:
            return False
        finally:
            probe.close()

    def publisher(self) -> Publisher:
        return GatewayPublisher(self._url, self._token)

    def query(self, sql: str, params: Mapping[str, Any]) -> Result:
        return self._fetch("/v1/query", {"sql": sql, "typed_params": encode_params(params)})

    def run_sql(self, sql: str) -> Result:
        return self.query(sql, {})

    def stream(
        self, sql: str, params: Mapping[str, Any]
    ) -> AbstractContextManager[pa.RecordBatchReader]:
        return stream_query(self.server.stream, sql, params)

    def backtest(self, job: str | None, rule: str | None, rules: AlertSettings | None) -> Result:
        # The receivers' URLs are secrets, and a backtest has no use for them.
        settings = rules and rules.model_dump(mode="json", exclude={"notify"})
        return self._fetch("/v1/backtest", {"job": job, "rule": rule, "settings": settings})

    def save_silence(self, silence: Silence) -> Silence:
        reply = self._post("/v1/silences", silence.model_dump(mode="json", exclude_unset=True))
        return Silence.model_validate_json(reply.body)

    def archive(self, detail_days: float | None, steps_days: float | None) -> dict[str, int]:
        reply = self._post("/v1/archive", {"detail_days": detail_days, "steps_days": steps_days})
        return dict(json.loads(reply.body))

    def delete_run(self, job: str, run: str) -> None:
        self._post("/v1/delete", {"job": job, "run": run})

    def replay(self, ids: Sequence[str] | None) -> Replayed:
        answer = json.loads(self._post("/v1/dead-letters/replay", {"ids": ids}).body)
        sent = [
            Position(Partition(p["topic"], p["partition"]), p["offset"])
            for p in answer["positions"]
        ]
        return Replayed(sent, answer["kept"])

    def backup(self) -> Generator[bytes, None, None]:
        with self._download("/v1/backup", {}, TAR) as body:
            while chunk := body.read(1 << 20):
                yield chunk

    def status(self) -> Status:
        return TypeAdapter(Status).validate_json(self.server.request("GET", "/v1/status").body)

    def _fetch(self, path: str, body: object) -> Result:
        reply = self._post(path, body, ARROW)
        table = pa.ipc.open_stream(reply.body).read_all()
        return Result(table, reply.headers["Stepwatch-Truncated"] == "true")

    def wait(self, positions: Sequence[Position]) -> list[str]:
        return self._wait([{"topic": t, "partition": n, "offset": o} for (t, n), o in positions])

    def deletion_days(self) -> Mapping[str, float | None]:
        # A token that may only publish can use no other route that knows them.
        reply = with_retries(partial(self._post, "/v1/wait", {"positions": []}))
        return dict(json.loads(reply.body).get("deletion_days", {}))

    def drain(self) -> None:
        self._wait(None)
        self._post("/v1/publish", {})

    def _wait(self, positions: list[dict[str, Any]] | None) -> list[str]:
        body = {"positions": positions, "run_jobs": True}
        while True:
            reply = with_retries(partial(self._post, "/v1/wait", body))
            answer = json.loads(reply.body)
            if answer["done"]:
                return list(answer["refused"])
            if answer["problem"]:
                raise UnavailableError(f"the topics have the data, but {answer['problem']}")

    def _post(self, path: str, body: object, accept: str = "application/json") -> Reply:
        headers = {"Content-Type": "application/json", "Accept": accept}
        return self.server.request("POST", path, json.dumps(body).encode(), headers)

    def _download(self, path: str, body: object, accept: str) -> AbstractContextManager[Body]:
        """Like `_post`, for an answer that may not fit in memory."""
        headers = {"Content-Type": "application/json", "Accept": accept}
        return self.server.stream("POST", path, json.dumps(body).encode(), headers)

    def close(self) -> None:
        self.server.close()
