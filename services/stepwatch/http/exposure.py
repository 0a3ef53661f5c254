"""The checks at start that keep a service from being open to a network by accident."""

import socket
from ipaddress import ip_address

from stepwatch.errors import UsageError
from stepwatch.settings import Settings, split_address

_OPT_OUT = "or STEPWATCH_ALLOW_UNAUTHENTICATED=true to trust everyone who can reach it"


def check_http(settings: Settings, lone_gateway: bool = False) -> None:
    publish, admin = settings.publish_token, settings.admin_token
    if publish is not None and publish == admin:
        raise UsageError("publish_token and admin_token must differ, or every job is an admin")
    if (read := settings.read_token) is not None:
        if read in (publish, admin):
            raise UsageError("read_token must differ from publish_token and admin_token")
        if admin is None and (publish is None or not lone_gateway):
            raise UsageError("with read_token, set STEPWATCH_ADMIN_TOKEN too")
    needed = {"STEPWATCH_PUBLISH_TOKEN": publish}
    if not lone_gateway:
        needed["STEPWATCH_ADMIN_TOKEN"] = admin
    missing = " and ".join(name for name, token in needed.items() if token is None)
    if missing and not settings.allow_unauthenticated and not _is_loopback(settings.http):
        raise UsageError(f"{settings.http} is not loopback: set {missing}, {_OPT_OUT}")
    if publish is not None and admin is None and not lone_gateway:
        raise UsageError("with publish_token alone nobody could read: set STEPWATCH_ADMIN_TOKEN")


def check_grpc(settings: Settings) -> None:
    if not (settings.grpc_allow or settings.allow_unauthenticated or _is_loopback(settings.grpc)):
        raise UsageError(
            f"{settings.grpc} is not loopback, and tfdbg cannot authenticate: set "
            f"STEPWATCH_GRPC_ALLOW to the jobs' networks, such as 10.0.0.0/8, {_OPT_OUT}"
        )


def _is_loopback(address: str) -> bool:
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {address}: its name does not resolve") from error
    return all(ip_address(place[0]).is_loopback for *_, place in found)
