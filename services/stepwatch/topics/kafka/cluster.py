"""Connects to Kafka's brokers, and says in one line why that failed."""

import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kafka import errors
from kafka.net.compat import KafkaNetClient

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import BadInputError, DeniedError, UnavailableError, UsageError

CONNECT_MS = 5_000
REQUEST_MS = 10_000
_PROBE_SECONDS = 1
_LOGIN_ERRORS = (errors.SaslAuthenticationFailedError, errors.UnsupportedSaslMechanismError)

# kafka-python logs every failed attempt. We report the outcome once, as an error of our own.
logging.getLogger("kafka").addHandler(logging.NullHandler())


class Cluster:
    """It holds no connection itself. Settings that can never work raise at construction."""

    def __init__(self, brokers: str, options: KafkaOptions) -> None:
        self.brokers = brokers
        self.options = options
        self._servers = [server.strip() for server in brokers.split(",") if server.strip()]
        if not self._servers or not all(map(_has_port, self._servers)):
            raise BadInputError(f"Kafka's brokers must be HOST:PORT,... and not {brokers!r}")
        self._tls = _make_tls(options) if options.security.endswith("SSL") else None
        self._config = {
            "bootstrap_servers": self._servers,
            "client_id": "stepwatch",
            "bootstrap_timeout_ms": CONNECT_MS,
            "request_timeout_ms": REQUEST_MS,
            "reconnect_backoff_max_ms": 1_000,
            "security_protocol": options.security,
            "ssl_context": self._tls,
            **_make_login(options),
        }

    def connect(self, kind: Callable[..., Any], **config: object) -> Any:
        """One of kafka-python's three clients. Raises `UnavailableError`."""
        networks = []

        def make_network(**settings: object) -> Any:
            networks.append(KafkaNetClient(**settings))
            _fail_on_refused_login(networks[-1]._manager)
            return networks[-1]

        with self.explained():
            try:
                return kind(**self._config, **config, kafka_client=make_network)
            except BaseException as error:
                # A constructor that raises leaves its thread and sockets behind.
                for network in networks:
                    with suppress(Exception):
                        network._net.stop()
                        network.close()
                if isinstance(error, errors.KafkaTimeoutError):
                    raise self._diagnose() from error
                raise

    @contextmanager
    def explained(self, action: str = "use its topics") -> Iterator[None]:
        """Turns kafka-python's errors into ours. `action` is what a permission may lack for."""
        try:
            yield
        except errors.SaslAuthenticationFailedError as error:
            raise DeniedError(
                f"Kafka at {self.brokers} refused the login of {self.options.username!r}: "
                "check kafka_username, kafka_password and kafka_mechanism"
            ) from error
        except errors.UnsupportedSaslMechanismError as error:
            raise DeniedError(
                f"Kafka at {self.brokers} does not offer {self.options.mechanism}: "
                "check kafka_mechanism"
            ) from error
        except errors.AuthorizationError as error:
            raise self.deny(action) from error
        except (errors.KafkaError, OSError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UnavailableError(f"cannot reach Kafka at {self.brokers}: {reason}") from error

    def deny(self, action: str) -> DeniedError:
        who = repr(self.options.username) if self.options.username else "this client"
        return DeniedError(f"Kafka at {self.brokers} does not permit {who} to {action}")

    def _diagnose(self) -> UnavailableError:
        """kafka-python reports a refused port and a bad certificate alike, as a time-out."""
        reason = ""
        for server in self._servers[:3]:
            host, _, port = server.rpartition(":")
            host = host.strip("[]")
            try:
                with socket.create_connection((host, int(port)), _PROBE_SECONDS) as plain:
                    reason = (
                        "it accepts connections but does not answer; "
                        f"check that kafka_security={self.options.security} suits this port"
                    )
                    if self._tls:
                        reason += ", and kafka_cert_file if it wants a client certificate"
                        self._tls.wrap_socket(plain, server_hostname=host).close()
                    if self.options.security.startswith("SASL"):
                        # kafka-python drops a refusal that it reads together with the hang-up.
                        reason += (
                            f"; or it refused the login of {self.options.username!r}: "
                            "check kafka_username, kafka_password and kafka_mechanism"
                        )
            except ssl.SSLCertVerificationError as error:
                return DeniedError(
                    f"cannot trust the certificate of Kafka at {server} "
                    f"({error.verify_message}): check kafka_ca_file and the broker's name"
                )
            except (OSError, UnicodeError) as error:
                reason = reason or getattr(error, "strerror", None) or str(error)
        return UnavailableError(f"cannot reach Kafka at {self.brokers}: {reason}")


def _fail_on_refused_login(manager: Any) -> None:
    """Left alone, bootstrap tries a wrong password again and again, and reports a time-out."""
    get_connection = manager.get_connection
    refusals: list[Exception] = []

    def note(error: Exception) -> None:
        if isinstance(error, _LOGIN_ERRORS):
            refusals.append(error)

    def get_watched_connection(*arguments: object, **options: object) -> Any:
        if manager.bootstrapped:
            return get_connection(*arguments, **options)
        if refusals:
            raise refusals[0]
        connection = get_connection(*arguments, **options)
        connection.init_future.add_errback(note)
        return connection

    manager.get_connection = get_watched_connection


def _has_port(server: str) -> bool:
    port = server.rpartition(":")[2]
    return ":" in server and port.isdecimal() and int(port) < 1 << 16


def _make_tls(options: KafkaOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    setting = f"kafka_ca_file {options.ca_file}"
    try:
        if options.ca_file:
            context.load_verify_locations(options.ca_file)
        else:
            context.load_default_certs()
        if options.cert_file:
            setting = f"kafka_cert_file {options.cert_file} with its unencrypted key"
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(options.cert_file, options.key_file, password="")
    except OSError as error:
        raise UsageError(f"cannot load {setting}: {error.strerror}") from error
    return context


class _Password(str):
    """kafka-python logs its whole configuration at DEBUG."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'***'"


def _make_login(options: KafkaOptions) -> dict[str, str]:
    if not options.security.startswith("SASL"):
        return {}
    if not options.username or not options.password:
        raise UsageError(
            f"kafka_security={options.security} needs kafka_username and kafka_password"
        )
    # At DEBUG, these two print every request, the login among them.
    for name in ("kafka.net.connection", "kafka.protocol.parser"):
        logging.getLogger(name).addFilter(_is_above_debug)
    return {
        "sasl_mechanism": options.mechanism,
        "sasl_plain_username": options.username,
        "sasl_plain_password": _Password(options.password),
    }


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG
