"""The role that a token gives."""

import hashlib
import hmac

from stepwatch.http.roles import Role
from stepwatch.http.sessions import Sessions
from stepwatch.settings import Settings, reveal


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Tokens:
    """Compares digests, so that the time taken tells nothing, not even a token's length."""

    def __init__(self, settings: Settings) -> None:
        tokens = {
            Role.PUBLISHER: reveal(settings.publish_token),
            Role.READER: reveal(settings.read_token),
            Role.ADMIN: reveal(settings.admin_token),
        }
        self._digests = [(_digest(token), role) for role, token in tokens.items() if token]
        keys = {
            role: _digest(f"session {token}")
            for role, token in tokens.items()
            if token and role & Role.READER
        }
        self.sessions = Sessions(keys, settings.data / "logouts")
        self.required = bool(self._digests)
        self.has_admin = settings.admin_token is not None

    def role_of(self, token: str) -> Role:
        shown, found = _digest(token), Role.STRANGER
        for digest, role in self._digests:
            if hmac.compare_digest(shown, digest):
                found = role
        return found

    def role_of_header(self, authorization: str) -> Role:
        scheme, _, token = authorization.partition(" ")
        return self.role_of(token.strip()) if scheme.lower() == "bearer" else Role.STRANGER
