"""The dashboard's sessions.

A cookie is signed with a key from its role's token, so it outlives a restart, and ends when that
token changes. Only logouts are stored, as a file each, which every process of a server can see.
"""

import hmac
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from stepwatch.errors import UnavailableError
from stepwatch.http.roles import Role

COOKIE = "stepwatch_session"
SESSION_SECONDS = 12 * 3600
_NAME = r"(\d{1,12})-[0-9a-f]{32}"
_COOKIE = re.compile(rf"({_NAME})\.([0-9a-f]{{64}})", re.ASCII)


class Sessions:
    def __init__(self, keys: Mapping[Role, bytes], logouts: Path) -> None:
        self._keys, self._logouts = keys, logouts

    def start(self, role: Role, now: float) -> str:
        name = f"{int(now) + SESSION_SECONDS}-{secrets.token_hex(16)}"
        return f"{name}.{self._sign(role, name)}"

    def role_of(self, cookie: str, now: float) -> Role:
        if found := _COOKIE.fullmatch(cookie):
            name, ends_at, signature = found.groups()
            for role in self._keys:
                if hmac.compare_digest(signature, self._sign(role, name)) and now < int(ends_at):
                    return Role.STRANGER if (self._logouts / name).exists() else role
        return Role.STRANGER

    def end(self, cookie: str, now: float) -> None:
        """Every copy of the cookie is refused from now on."""
        if not self.role_of(cookie, now):
            return
        try:
            self._logouts.mkdir(exist_ok=True)
            (self._logouts / cookie.partition(".")[0]).touch()
            for file in self._logouts.iterdir():
                if (found := re.fullmatch(_NAME, file.name)) and int(found[1]) <= now:
                    file.unlink(missing_ok=True)
        except OSError as error:
            raise UnavailableError(f"the logout could not be stored: {error.strerror}") from error

    def _sign(self, role: Role, name: str) -> str:
        return hmac.new(self._keys[role], name.encode(), "sha256").hexdigest()
