"""The dashboard's sessions.

A cookie is signed with a key from its role's token, so it outlives a restart, and ends when that
token changes. Only logouts are stored, as a file each, which every process of a server can see.
"""

import hmac
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from stepwatch.errors import UnavailableError
from stepwatch.http.roles import Role

COOKIE = "stepwatch_session"
SESSION_SECONDS = 12 * 3600
_NAME = r"(\d{1,12})-[0-9a-f]{32}"
_COOKIE = re.compile(rf"({_NAME})\.([0-9a-f]{{64}})", re.ASCII)


def _ends_at(name: str) -> int:
    """Zero for what is not a session's name."""
    return int(found[1]) if (found := re.fullmatch(_NAME, name, re.ASCII)) else 0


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
        if self.role_of(cookie, now):
            self.add_logouts([cookie.partition(".")[0]], now)

    def list_logouts(self, now: float) -> list[str]:
        """The names of the ended sessions that have not expired, for other shards."""
        return [file.name for file in self._logouts.glob("*") if _ends_at(file.name) > now]

    def add_logouts(self, names: Iterable[str], now: float) -> None:
        new = [n for n in names if _ends_at(n) > now and not (self._logouts / n).exists()]
        if not new:
            return
        try:
            self._logouts.mkdir(exist_ok=True)
            for name in new:
                (self._logouts / name).touch()
            for file in self._logouts.iterdir():
                if 0 < _ends_at(file.name) <= now:
                    file.unlink(missing_ok=True)
        except OSError as error:
            raise UnavailableError(f"the logout could not be stored: {error.strerror}") from error

    def _sign(self, role: Role, name: str) -> str:
        return hmac.new(self._keys[role], name.encode(), "sha256").hexdigest()
