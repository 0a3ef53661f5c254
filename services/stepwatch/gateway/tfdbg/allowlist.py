"""Who may use the tfdbg port. TensorFlow cannot authenticate, so its address has to do."""

import logging
import time
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any

import grpc

from stepwatch.gateway.tfdbg.naming import peer_host
from stepwatch.http.roles import Role
from stepwatch.http.tokens import Tokens
from stepwatch.settings import Settings

log = logging.getLogger(__name__)

_LOG_SECONDS = 30


class Allowlist:
    """Its checks end a refused call by raising, and come before any message is read."""

    def __init__(self, settings: Settings) -> None:
        self._networks = [ip_network(network) for network in settings.grpc_allow]
        self._tokens = Tokens(settings)
        self._quiet_until = 0.0

    async def admit(self, call: Any) -> None:
        host = peer_host(call.peer())
        if self._allows(host) or self._role(call) & Role.PUBLISHER:
            return
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_SECONDS
            log.warning("refused tfdbg from %s, which is not in grpc_allow", host)
        await call.abort(grpc.StatusCode.PERMISSION_DENIED, f"{host} is not in grpc_allow")

    async def admit_control(self, call: Any) -> None:
        await self.admit(call)
        if self._tokens.has_admin and self._role(call) is not Role.ADMIN:
            await call.abort(
                grpc.StatusCode.UNAUTHENTICATED, "this needs the admin token: set STEPWATCH_TOKEN"
            )

    def _allows(self, host: str) -> bool:
        if not self._networks:
            return True
        try:
            address = ip_address(host)
        except ValueError:
            return False
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return any(address in network for network in self._networks)

    def _role(self, call: Any) -> Role:
        metadata = dict(call.invocation_metadata() or ())
        return self._tokens.role_of_header(metadata.get("authorization", ""))
