"""The routes that shards call on each other. Each answers from its own store alone."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.web.api.query import Query, answer
from stepwatch.web.api.streaming import make_query_threads
from stepwatch.web.shards.fleet import ASK_PATH, Fleet
from stepwatch.web.shards.lists import QUERY_PATH
from stepwatch.web.shards.peers import SHARD_HEADER
from stepwatch.web.shards.questions import ANY_QUESTION
from stepwatch.web.shards.shared import Offer, Reply
from stepwatch.web.shards.sync import SNAPSHOT_PATH, SYNC_PATH
from stepwatch.web.shards.tables import pack


async def answer_as_shard(
    fleet: Fleet, request: Request, handler: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Says which shard this is, and does nothing that was meant for another."""
    response: Response
    try:
        if request.headers.get(SHARD_HEADER, fleet.identity) == fleet.identity:
            response = await handler(request)
        else:
            response = JSONResponse({"detail": f"this is {fleet.identity}"}, 421)
    except (BadInputError, UnavailableError) as error:
        status = 400 if isinstance(error, BadInputError) else 503
        response = JSONResponse({"detail": str(error)}, status)
    response.headers[SHARD_HEADER] = fleet.identity
    return response


def peer_routes(fleet: Fleet) -> APIRouter:
    class PeerRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()
            return partial(answer_as_shard, fleet, handler=handler)

    router = APIRouter(route_class=PeerRoute, include_in_schema=False)
    # Not the pages' threads: those of two shards could all be waiting for each other.
    in_thread, in_query_thread = make_query_threads(), make_query_threads()

    @router.post(ASK_PATH)
    async def ask(request: Request) -> Response:
        try:
            question = ANY_QUESTION.validate_json(await request.body())
        except ValidationError as error:
            raise BadInputError("this release does not know that question") from error
        return await in_thread(lambda: Response(pack(fleet.answer(question))))

    @router.post(SNAPSHOT_PATH)
    async def snapshot(if_none_match: Annotated[str, Header()] = "") -> Response:
        def read() -> Response:
            tag, content = fleet.snapshot.read()
            if tag == if_none_match:
                return Response(status_code=304)
            return Response(content, headers={"ETag": tag})

        return await in_thread(read)

    @router.post(SYNC_PATH)
    async def sync(offer: Offer) -> Response:
        def trade() -> Response:
            fleet.shared.take(offer)
            ours = dict(fleet.shared.offer(answering=offer))
            reply = Reply(**ours, ingest=fleet.ingest(), shards=fleet.shards)
            return Response(reply.model_dump_json(), media_type="application/json")

        return await in_thread(trade)

    @router.post(QUERY_PATH)
    async def query(request: Request, shard: int, body: Query) -> Response:
        """`/v1/query` on the named shard. The commands `show` and `compare` call it too."""
        if SHARD_HEADER in request.headers and shard != fleet.shard:
            raise BadInputError("a request from a shard is not passed on")
        accept = request.headers.get("Accept", "")
        return await in_query_thread(
            lambda: answer(fleet.lists().run_sql(shard, body.sql, body.values()), accept)
        )

    return router
