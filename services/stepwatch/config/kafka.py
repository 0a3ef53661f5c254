"""The `kafka_*` settings: their defaults and their checks, for the services and clients alike."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from ipaddress import ip_address
from typing import Any, Self
from urllib.parse import urlsplit

from stepwatch.errors import BadInputError


@dataclass(frozen=True)
class KafkaOptions:
    """The settings without their prefix, in a form that a job can hold without pydantic."""

    security: str = "PLAINTEXT"
    mechanism: str = "SCRAM-SHA-512"
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    oauth_url: str | None = None
    oauth_client_id: str | None = None
    oauth_client_secret: str | None = field(default=None, repr=False)
    oauth_scope: str | None = None
    oauth_token_file: str | None = None
    oauth_extensions: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    create_topics: bool = True
    partitions: int = 4
    replication: int | None = None
    group: str | None = None

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """From values by setting name. Other names are ignored.

        Raises `BadInputError`, naming the setting, for a value that it cannot use.
        """
        chosen = {}
        for name in NAMES:
            try:
                chosen[name.removeprefix("kafka_")] = parse(name, values.get(name))
            except BadInputError as error:
                raise BadInputError(f"setting {name}: {error}") from None
        return cls(**chosen)


NAMES = tuple(f"kafka_{option.name}" for option in fields(KafkaOptions))


def parse(name: str, value: object) -> Any:
    """One setting's value, from text or already typed. None and "" give its default.

    The `BadInputError` that it raises never quotes the value, which may be a secret.
    """
    if reveal := getattr(value, "get_secret_value", None):
        value = reveal()
    if value is None or value == "":
        return getattr(KafkaOptions, name.removeprefix("kafka_"))
    return _PARSERS.get(name, str)(str(value))


def _one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text.upper() not in choices:
            raise BadInputError(f"use one of {', '.join(choices)}")
        return text.upper()

    return choose


def _flag(text: str) -> bool:
    if text.lower() in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text.lower() in ("0", "false", "f", "no", "n", "off"):
        return False
    raise BadInputError("use true or false")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise BadInputError("use a whole number, 1 or more")
    return int(text)


def _token_url(text: str) -> str:
    """The client's secret goes there, so it must not cross a network unencrypted."""
    try:
        url = urlsplit(text)
        host = url.hostname or ""
        is_private = url.scheme == "https" or (
            url.scheme == "http" and (host == "localhost" or ip_address(host).is_loopback)
        )
        if is_private and host and url.port != 0 and url.username is None:
            return text
    except ValueError:
        pass
    raise BadInputError("use https://HOST/PATH with no password in it, or http:// on loopback")


def split_extensions(text: str) -> dict[str, str]:
    """SASL extensions, whose names RFC 7628 limits to letters."""
    pairs = [re.fullmatch(r"\s*([A-Za-z]+)=([!-~]+)\s*", pair) for pair in text.split(",")]
    if not all(pair and pair[1] != "auth" for pair in pairs):
        raise BadInputError("use name=value,name=value, with names of letters other than auth")
    return {pair[1]: pair[2] for pair in pairs if pair}


def _extensions(text: str) -> str:
    split_extensions(text)
    return text


_PARSERS: dict[str, Callable[[str], object]] = {
    "kafka_security": _one_of("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "kafka_mechanism": _one_of(
        "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"
    ),
    "kafka_oauth_url": _token_url,
    "kafka_oauth_client_secret": str.strip,
    "kafka_oauth_extensions": _extensions,
    "kafka_create_topics": _flag,
    "kafka_partitions": _count,
    "kafka_replication": _count,
}
