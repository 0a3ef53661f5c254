"""The settings of the commands and services, checked once at start."""

import os
import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from stepwatch import config
from stepwatch.alert_settings import AlertSettings
from stepwatch.config import kafka as kafka_config
from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import BadInputError, UsageError
from stepwatch.wire.shards import MOST_SHARDS


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadInputError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def _address(text: str) -> str:
    split_address(text)
    return text


def http_url(host: str, port: int) -> str:
    """How this machine reaches a listening address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _site(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@<>]+(/[^\s?#<>]*)?", text):
        raise BadInputError("use http://HOST or https://HOST, with no password, query or fragment")
    return text.rstrip("/")


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _token(secret: SecretStr) -> SecretStr:
    return SecretStr(config.clean_token(secret.get_secret_value()))


def _network(text: str) -> str:
    return str(ip_network(text, strict=False))


def reveal(secret: SecretStr | None) -> str | None:
    return None if secret is None else secret.get_secret_value()


def _default_data() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "stepwatch"


Address = Annotated[str, AfterValidator(_address)]
Site = Annotated[str, AfterValidator(_site)]
Sites = Annotated[tuple[Site, ...], BeforeValidator(_split_commas)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Networks = Annotated[
    tuple[Annotated[str, AfterValidator(_network)], ...], BeforeValidator(_split_commas)
]
Token = Annotated[SecretStr, AfterValidator(_token)]
Days = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_default=True, hide_input_in_errors=True
    )

    data: Folder = Field(
        default_factory=_default_data,
        description="The data folder. By default, `~/.local/share/stepwatch`.",
    )
    url: str | None = Field(
        default=None, description="The server that commands and clients talk to."
    )
    kafka: str | None = Field(
        None, description="Kafka brokers, as `HOST:PORT,...`. Unset, the topics are embedded."
    )
    kafka_security: str = Field(
        KafkaOptions.security, description="`PLAINTEXT`, `SSL`, `SASL_PLAINTEXT` or `SASL_SSL`."
    )
    kafka_mechanism: str = Field(
        KafkaOptions.mechanism,
        description="For SASL: `PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512`, `OAUTHBEARER` or "
        "`AWS_MSK_IAM`. See [Kafka](kafka.md).",
    )
    kafka_username: str | None = Field(None, description="For `PLAIN` and SCRAM.")
    kafka_password: SecretStr | None = Field(None, description="For `PLAIN` and SCRAM.")
    kafka_oauth_url: str | None = Field(None, description="For `OAUTHBEARER`: the token endpoint.")
    kafka_oauth_client_id: str | None = Field(None, description="For the token endpoint.")
    kafka_oauth_client_secret: SecretStr | None = Field(None, description="For the token endpoint.")
    kafka_oauth_scope: str | None = Field(
        None, description="The scopes to ask the token endpoint for, separated by spaces."
    )
    kafka_oauth_token_file: Path | None = Field(
        None, description="Instead of an endpoint: a file with a token that another program renews."
    )
    kafka_oauth_extensions: str | None = Field(
        None, description="SASL extensions to send with the token, as `name=value,name=value`."
    )
    kafka_ca_file: Path | None = Field(None, description="PEM. Unset, the system's authorities.")
    kafka_cert_file: Path | None = Field(None, description="A client certificate, as PEM.")
    kafka_key_file: Path | None = Field(None, description="Its key, unless that file holds it.")
    kafka_create_topics: bool = Field(
        KafkaOptions.create_topics, description="Whether to make missing topics."
    )
    kafka_partitions: int = Field(
        KafkaOptions.partitions, description="For the topics that it makes."
    )
    kafka_replication: int | None = Field(
        None, description="For the topics that it makes. Unset, the brokers' default."
    )
    kafka_group: str | None = Field(
        None, description="The consumer group that mirrors progress. Unset, the topic prefix."
    )
    topic_prefix: str = Field(
        config.DEFAULT_TOPIC_PREFIX,
        pattern=r"^[A-Za-z0-9._-]{1,200}$",
        description="What the topics' names start with. One prefix feeds one store.",
    )
    shards: int = Field(
        1,
        ge=1,
        le=MOST_SHARDS,
        description="How many stores share the jobs: see [Shards](shards.md).",
    )
    shard: int = Field(0, ge=0, description="Which of them a consumer is, counting from 0.")
    shard_urls: Sites = Field(
        (),
        description="Where each shard's consumer listens: a URL for each, in order, or one with "
        "`{shard}` for its number.",
    )
    lake: str | None = Field(
        None,
        description="A folder or an object store's URL to publish to: see [The lake](lake.md).",
    )
    lake_seconds: float = Field(60, gt=0, description="The time between passes to the lake.")
    http: Address = Field(config.DEFAULT_HTTP, description="Where a service listens for HTTP.")
    public_url: Site | None = Field(
        None, description="Where people reach the dashboard, for links. By default, `http`."
    )
    grpc: Address = Field(
        config.DEFAULT_GRPC, description="Where a gateway listens for tfdbg, and where to find it."
    )
    token: Token | None = Field(None, description="What a client or a command shows the server.")
    publish_token: Token | None = Field(
        None, description="Lets its holder publish: see [Security](security.md)."
    )
    read_token: Token | None = Field(
        None, description="Lets its holder see the pages and the metrics, and run queries."
    )
    admin_token: Token | None = Field(None, description="Lets its holder read, manage and publish.")
    allow_unauthenticated: bool = Field(
        False, description="Listen beyond loopback without tokens, or without `grpc_allow`."
    )
    allowed_hosts: Patterns = Field(
        (), description="Globs on the names that a browser may use, besides `public_url`'s."
    )
    grpc_allow: Networks = Field(
        (), description="The networks that may use the tfdbg port, such as `10.0.0.0/8`."
    )
    requests_per_second: int = Field(
        100_000, ge=1, description="The most HTTP requests that one address may make."
    )
    intake_buffer_mb: int = Field(
        256, ge=1, description="The most bytes of HTTP requests that may wait to be published."
    )
    intake_requests: int = Field(1024, ge=1, description="The most requests that may so wait.")
    debug_watches: Patterns = Field(
        (), description="Gated watches that start on: globs on the node, or on `node:slot:DebugOp`."
    )
    debug_hold_seconds: float = Field(
        300, gt=0, description="How long a breakpoint may hold a job."
    )
    debug_buffer_mb: int = Field(
        512, ge=16, description="The most debugger data that a gateway keeps in memory."
    )
    debug_source_text: bool = Field(
        True, description="Whether clients send, and the store keeps, users' source code."
    )
    store_memory_mb: int = Field(
        512,
        ge=128,
        description="DuckDB's memory limit, shared by ingest, rollups and pages. "
        "It uses one core for each 128 MiB, at most.",
    )
    query_seconds: float = Field(30, gt=0, description="A query is stopped after this long.")
    query_memory_mb: int = Field(
        768, ge=256, description="The most memory that all users' queries may take together."
    )
    query_disk_mb: int = Field(
        4096, ge=0, description="The most that all users' queries may spill to the disk."
    )
    query_processes: int = Field(
        2, ge=1, description="How many queries may run at once. SQL rules and streams are apart."
    )
    query_rows: int = Field(100_000, gt=0, description="A result is cut after this many rows.")
    rollup_seconds: float = Field(10, gt=0, description="The time between rollup passes.")
    alert_seconds: float = Field(10, gt=0, description="The time between alert passes.")
    lost_seconds: float = Field(
        60, gt=0, description="A worker that the server has not heard for this long is lost."
    )
    archive_detail_days: Days = Field(
        2, description="Nodes, ops, operations and debug tensors move to Parquet at this age."
    )
    archive_steps_days: Days = Field(14, description="Steps and rollups move at this age.")
    archive_after_mb: int = Field(
        4096,
        ge=1,
        description="Past this size of the DuckDB file, its oldest rows move at any age.",
    )
    delete_detail_days: Days | None = Field(
        None, description="That detail is deleted at this age. Unset, it is kept."
    )
    delete_steps_days: Days | None = Field(
        None, description="Steps, rollups and the rest are deleted at this age. Unset, never."
    )
    dead_letters_mb: int = Field(
        256, ge=1, description="Past this size, the oldest dead letters are thrown away."
    )
    retention_seconds: float = Field(300, gt=0, description="The time between retention passes.")
    alerts: AlertSettings = Field(
        default_factory=lambda: AlertSettings.model_validate({}),
        description="Rules and receivers, in the file only: see [Alerts](alerts.md).",
    )
    metrics_jobs: int = Field(200, ge=0, description="The most jobs that `/metrics` describes.")
    cors_origins: Patterns = Field((), description="The sites whose pages may post operations.")

    # The client reads these for itself. They are here to be documented, and allowed in the file.
    job: str | None = Field(default=None, description="Client: the job's name.")
    run: str | int | None = Field(default=None, description="Client: the run's name.")
    worker: str | int | None = Field(default=None, description="Client: the worker's name.")
    tags: dict[str, Any] | str | None = Field(
        default=None, description="Client: tags, as a table, JSON, or `key=value,key=value`."
    )
    spool: Path | None = Field(
        default=None, description="Client: where unsent data waits. By default, a temporary folder."
    )
    spool_mb: int = Field(config.DEFAULT_SPOOL_MB, description="Client: a process's spool limit.")
    reset_peaks: bool = Field(
        False, description="Client: get exact peaks by resetting counters that the job may read."
    )
    diagnose: bool = Field(True, description="Client: look for the leaking line when memory grows.")
    trace_every: int = Field(0, description="Client: profile every Nth step; 0 is never.")

    @field_validator(*kafka_config.NAMES, mode="before")
    @classmethod
    def _parse_kafka(cls, value: object, info: ValidationInfo) -> Any:
        return kafka_config.parse(info.field_name or "", value)

    @field_validator("shard")
    @classmethod
    def _check_shard(cls, shard: int, info: ValidationInfo) -> int:
        if shard >= (shards := info.data.get("shards", shard + 1)):
            raise BadInputError(
                f"shards count from 0, so it must be below shards, which is {shards}"
            )
        return shard

    @field_validator("shard_urls")
    @classmethod
    def _expand_urls(cls, urls: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        shards = info.data.get("shards", len(urls))
        if len(urls) == 1 and "{shard}" in urls[0]:
            return tuple(urls[0].replace("{shard}", str(shard)) for shard in range(shards))
        if urls and (len(urls) != shards or any("{shard}" in url for url in urls)):
            raise BadInputError(
                f"shards is {shards}, so give that many URLs, or one with {{shard}} in it"
            )
        if len(set(urls)) < len(urls):
            raise BadInputError("two shards cannot have the same URL")
        return urls

    def was_given(self, name: str) -> bool:
        return name in self.model_fields_set

    def command_token(self) -> str | None:
        """A command that shares a server's settings needs no token of its own."""
        return reveal(self.token or self.admin_token or self.publish_token or self.read_token)


def load(**flags: Any) -> Settings:
    values = config.merge(config.layers(flags, Settings.model_fields))
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part) for part in first["loc"])
        # Not chained: pydantic's error holds the refused values, which may be secrets.
        if first["type"] == "extra_forbidden":
            raise UsageError(f"there is no setting named {name}") from None
        reason = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"setting {name}: {reason}") from None
