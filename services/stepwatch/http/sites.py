"""Telling this server's own pages from another site's, by the headers that a browser sets."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from stepwatch.settings import Settings, split_address

_LONGEST_HOST = 260


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _authority(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].lower()


class Sites:
    """Headers are given with their names in lower case."""

    def __init__(self, settings: Settings) -> None:
        self._public = _authority(settings.public_url or "")
        self._names = {"localhost", split_address(settings.http)[0].lower()}
        self._names |= {_host_name(self._public)} - {""}
        self._names |= {_host_name(_authority(url)) for url in settings.shard_urls}
        self._patterns = [_host_name(pattern) for pattern in settings.allowed_hosts if pattern]
        self._knows = lru_cache(256)(self._look_up)

    def knows_host(self, headers: Mapping[str, str]) -> bool:
        """False for a name that another site could have pointed at this address."""
        host = headers.get("host", "localhost")
        return len(host) <= _LONGEST_HOST and self._knows(host)

    def _look_up(self, host: str) -> bool:
        name = _host_name(host)
        try:
            # Rebinding needs a name, so any address will do.
            ip_address(name)
        except ValueError:
            return name in self._names or any(fnmatchcase(name, p) for p in self._patterns)
        return True

    def is_foreign(self, headers: Mapping[str, str]) -> bool:
        """Whether another site's page caused the request. Another port is another site."""
        if (site := headers.get("sec-fetch-site")) is not None:
            return site not in ("same-origin", "none")
        # Browsers leave that header out over plain HTTP, except to loopback.
        if (source := headers.get("origin") or headers.get("referer")) is None:
            return False
        authority = _authority(source)
        return not authority or authority not in (headers.get("host", "").lower(), self._public)


def is_navigation(headers: Mapping[str, str]) -> bool:
    """Whether the answer is to fill a tab, where its user sees it."""
    if (destination := headers.get("sec-fetch-dest")) is not None:
        return destination == "document"
    return "text/html" in headers.get("accept", "")
