"""Where the slim client sends a query. It cannot open a data folder, so it needs a server."""

from os import PathLike

from stepwatch import config
from stepwatch.client.delivery.http import Server
from stepwatch.errors import UsageError

_TOKENS = ("token", "admin_token", "publish_token", "read_token")


def find_server(url: str | None, data: str | PathLike[str] | None, token: str | None) -> Server:
    """From the arguments, the variables and the file, in the order that a command reads them."""
    given = {"url": url, "data": data, "token": token}
    values = config.merge(config.layers(given, ("url", "data", *_TOKENS)))
    if "data" in values and "url" not in values:
        raise UsageError(
            "stepwatch-client cannot open a data folder: "
            "give url=, or install the full stepwatch package instead"
        )
    tokens = (config.clean_token(values[name]) for name in _TOKENS if name in values)
    # The server limits a query's time, so this side does not.
    return Server(str(values.get("url", config.DEFAULT_URL)), None, next(tokens, None))
