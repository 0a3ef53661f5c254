"""Who may use which route. A route that is not listed here needs the admin token."""

from enum import Flag


class Role(Flag):
    """`a & b` is true if they have a right in common."""

    STRANGER = 0
    PUBLISHER = 1
    READER = 2
    MANAGER = 4
    ADMIN = PUBLISHER | READER | MANAGER


INTAKE = ("/v1/envelopes", "/v1/operations")
_FOR_PUBLISHERS = (*INTAKE, "/v1/wait")
_READING_PAGES = (
    *("/", "/hosts", "/run", "/chart", "/trace"),
    *("/compare", "/alerts", "/sql", "/sql.csv"),
)
_FOR_READERS = (
    *_READING_PAGES,
    *("/ingest", "/logout", "/metrics", "/openapi.json"),
    *("/v1/query", "/v1/query/stream", "/v1/status", "/v1/backtest"),
    *("/v1/shards", "/v1/runs", "/v1/run", "/v1/alerts"),
    *("/v1/shard/ask", "/v1/shard/snapshot", "/v1/shard/query"),
)


def find_allowed(path: str, lone_gateway: bool, method: str = "POST") -> Role | None:
    """The rights of which a request needs one. None if anyone may ask."""
    if path in _FOR_PUBLISHERS:
        return Role.PUBLISHER
    if lone_gateway and path == "/metrics":
        return Role.PUBLISHER | Role.READER
    if not lone_gateway and (path == "/login" or path.startswith("/static/")):
        return None
    if (method, path) == ("GET", "/v1/silences"):
        return Role.READER
    return Role.READER if path in _FOR_READERS else Role.MANAGER


def name_token(role: Role) -> str:
    """The least token that has one of the role's rights."""
    if role & Role.PUBLISHER:
        return "publish token"
    return "read token" if role & Role.READER else "admin token"
