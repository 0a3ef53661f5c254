"""The `kafka_*` settings, for the services and for clients."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

_CHOICES = {
    "security": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"),
}
_YES = ("1", "true", "t", "yes", "y", "on")
_NO = ("0", "false", "f", "no", "n", "off")


@dataclass(frozen=True)
class KafkaOptions:
    """The `kafka_*` settings, in a form that a training job can hold without pydantic."""

    NAMES: ClassVar[tuple[str, ...]] = (
        "kafka_security",
        "kafka_mechanism",
        "kafka_username",
        "kafka_password",
        "kafka_ca_file",
        "kafka_cert_file",
        "kafka_key_file",
        "kafka_create_topics",
        "kafka_partitions",
        "kafka_replication",
        "kafka_group",
    )

    security: str = "PLAINTEXT"
    mechanism: str = "SCRAM-SHA-512"
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    create_topics: bool = True
    partitions: int = 4
    replication: int | None = None
    group: str | None = None

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """From values by setting name, typed or as text. None and "" mean unset.

        Other names are ignored. Raises ValueError, naming the setting, for a value it cannot use.
        """
        chosen: dict[str, Any] = {}
        for name in cls.NAMES:
            value = values.get(name)
            if reveal := getattr(value, "get_secret_value", None):
                value = reveal()
            if value is not None and value != "":
                key = name.removeprefix("kafka_")
                chosen[key] = _parse(key, str(value))
        return cls(**chosen)


def _parse(key: str, text: str) -> str | int | bool:
    if key in _CHOICES:
        if text.upper() not in _CHOICES[key]:
            raise ValueError(f"kafka_{key} must be one of {', '.join(_CHOICES[key])}")
        return text.upper()
    if key == "create_topics":
        if text.lower() not in _YES + _NO:
            raise ValueError(f"kafka_{key} must be true or false")
        return text.lower() in _YES
    if key in ("partitions", "replication"):
        if not text.strip().isdecimal() or int(text) < 1:
            raise ValueError(f"kafka_{key} must be a whole number, 1 or more")
        return int(text)
    return text
