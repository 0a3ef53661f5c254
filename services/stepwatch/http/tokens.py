"""What a token or a dashboard session allows."""

import hashlib
import hmac
from enum import IntEnum

from stepwatch.settings import Settings, reveal

COOKIE = "stepwatch_session"
SESSION_SECONDS = 12 * 3600


class Role(IntEnum):
    """Each may do all that those before it may."""

    STRANGER = 0
    PUBLISHER = 1
    ADMIN = 2


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Tokens:
    """Compares digests, so that the time taken tells nothing, not even a token's length."""

    def __init__(self, settings: Settings) -> None:
        publish, admin = reveal(settings.publish_token), reveal(settings.admin_token)
        pairs = ((publish, Role.PUBLISHER), (admin, Role.ADMIN))
        self._digests = [(_digest(token), role) for token, role in pairs if token]
        self._session_key = _digest(f"session {admin}") if admin else None
        self.required = bool(self._digests)
        self.has_admin = admin is not None

    def role_of(self, token: str) -> Role:
        shown, found = _digest(token), Role.STRANGER
        for digest, role in self._digests:
            if hmac.compare_digest(shown, digest):
                found = role
        return found

    def role_of_header(self, authorization: str) -> Role:
        scheme, _, token = authorization.partition(" ")
        return self.role_of(token.strip()) if scheme.lower() == "bearer" else Role.STRANGER

    def start_session(self, now: float) -> str:
        """Signed and not stored: it outlives a restart, and ends when the admin token changes."""
        ends_at = str(int(now) + SESSION_SECONDS)
        return f"{ends_at}.{self._sign(ends_at)}"

    def is_session(self, cookie: str, now: float) -> bool:
        ends_at, _, signature = cookie.partition(".")
        if not (self.has_admin and cookie.isascii()):
            return False
        return hmac.compare_digest(signature, self._sign(ends_at)) and now < int(ends_at)

    def _sign(self, text: str) -> str:
        assert self._session_key is not None
        return hmac.new(self._session_key, text.encode(), "sha256").hexdigest()
