"""SQL over HTTP."""

from typing import Annotated, Any

import pyarrow as pa
from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, ConfigDict, Field

from stepwatch.queries.guard import Limits, Result, run_query
from stepwatch.queries.pool import set_capacity
from stepwatch.queries.stream import Stream
from stepwatch.store.database import Store
from stepwatch.store.render import ARROW, plain_rows, to_json
from stepwatch.web.api.streaming import ClosingResponse, make_query_threads
from stepwatch.wire.ipc import write_stream
from stepwatch.wire.params import decode_params
from stepwatch.wire.scope import OneShard


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sql: str = Field(max_length=1 << 20)
    params: dict[str, Any] = Field({}, description="Values for `$name` in the query.")
    typed_params: dict[str, Any] = Field(
        {}, description='More values, where an object names a type: `{"date": "2030-01-02"}`.'
    )

    def values(self) -> dict[str, Any]:
        return self.params | decode_params(self.typed_params)


class Answer(BaseModel):
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool = Field(description="Whether the result was cut at the row limit.")
    note: str | None = Field(None, description="Only from a shard: that it sees no other shard.")


def query_routes(store: Store, limits: Limits) -> APIRouter:
    """From now on, the store's SQL rules share the capacity of `limits` too."""
    set_capacity(store, limits)
    router, in_thread = APIRouter(), make_query_threads()

    @router.post("/v1/query", response_model=Answer, responses={200: {"content": {ARROW: {}}}})
    async def query(body: Query, accept: Annotated[str, Header()] = "") -> Response:
        """Run one read-only SELECT. The `Stepwatch-Truncated` header says if it was cut."""
        return await in_thread(
            lambda: answer(run_query(store, body.sql, body.values(), limits), accept)
        )

    @router.post(
        "/v1/query/stream", response_class=Response, responses={200: {"content": {ARROW: {}}}}
    )
    async def stream(body: Query) -> Response:
        """Every row of one SELECT, as an Arrow stream. Its last batch says how the query ended."""
        return await in_thread(lambda: open_stream(body))

    def open_stream(body: Query) -> Response:
        rows = Stream(store, body.sql, body.values(), limits)
        response = ClosingResponse(write_stream(rows.schema, rows), ARROW, rows.close)
        response.headers.update(_name_shard(rows.schema))
        return response

    return router


def _name_shard(schema: pa.Schema) -> dict[str, str]:
    shard = OneShard.find(schema.metadata)
    return {"Stepwatch-Shard": f"{shard.shard}/{shard.shards}"} if shard else {}


def answer(result: Result, accept: str) -> Response:
    headers = {"Stepwatch-Truncated": str(result.truncated).lower()}
    headers |= _name_shard(result.table.schema)
    if ARROW not in accept:
        content = {
            "columns": result.table.column_names,
            "rows": plain_rows(result.table),
            "truncated": result.truncated,
        }
        if shard := OneShard.find(result.table.schema.metadata):
            content["note"] = shard.describe()
        text = to_json(content, ensure_ascii=False, separators=(",", ":"))
        return Response(text, media_type="application/json", headers=headers)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, result.table.schema) as stream:
        stream.write_table(result.table)
    return Response(memoryview(sink.getvalue()), media_type=ARROW, headers=headers)
