"""All the shards, as a command sees them through any one of them."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import pyarrow as pa
from pydantic import TypeAdapter

from stepwatch.access.connect import Access
from stepwatch.access.remote import RemoteAccess
from stepwatch.client.delivery.http import Server
from stepwatch.queries.guard import Result
from stepwatch.reports.runs import Run
from stepwatch.store.render import ARROW
from stepwatch.wire.params import encode_params


class FleetAccess:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.missing: dict[int, dict[str, Any]] = {}
        """By number, the shards that an answer has named as missing."""

    def get(self, path: str, **params: object) -> dict[str, Any]:
        given = {name: value for name, value in params.items() if value is not None}
        target = f"{path}?{urlencode(given, doseq=True)}".removesuffix("?")
        answer = dict(json.loads(self._server.request("GET", target).body))
        self.missing |= {absent["shard"]: absent for absent in answer["missing"]}
        return answer

    def find_run(self, name: str, job: str | None) -> tuple[Run, int]:
        """With its shard. Raises `UnavailableError` if that does not answer."""
        row = self.get("/v1/run", name=name, job=job)["run"]
        return read_run(row), row["shard"]

    def query(self, shard: int, sql: str, params: Mapping[str, Any]) -> Result:
        body = json.dumps({"sql": sql, "typed_params": encode_params(params)}).encode()
        headers = {"Content-Type": "application/json", "Accept": ARROW}
        reply = self._server.request("POST", f"/v1/shard/query?shard={shard}", body, headers)
        table = pa.ipc.open_stream(reply.body).read_all()
        return Result(table, reply.headers["Stepwatch-Truncated"] == "true")


_RUN = TypeAdapter(Run)


def read_run(row: Mapping[str, Any]) -> Run:
    return _RUN.validate_python(row)


def find_fleet(access: Access) -> FleetAccess | None:
    """None for a folder, and for a server that has the only store."""
    if not isinstance(access, RemoteAccess):
        return None
    health = access.server.request("GET", "/healthz").body
    return FleetAccess(access.server) if b'"shards"' in health else None
