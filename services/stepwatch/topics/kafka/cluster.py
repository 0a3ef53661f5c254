"""Connects to Kafka's brokers, and says in one line why that failed."""

import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kafka import KafkaConsumer, errors
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import BadInputError, DeniedError, UnavailableError
from stepwatch.topics.kafka.login import choose_login, make_tls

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
        self._tls = make_tls(options) if options.security.endswith("SSL") else None
        self._login = choose_login(options)
        self._config = {
            "bootstrap_servers": self._servers,
            "client_id": "stepwatch",
            "bootstrap_timeout_ms": CONNECT_MS,
            "request_timeout_ms": REQUEST_MS,
            "reconnect_backoff_max_ms": 1_000,
            "security_protocol": options.security,
            "ssl_context": self._tls,
        }

    def connect(self, kind: Callable[..., Any], **config: object) -> Any:
        """One of kafka-python's three clients. Raises `UnavailableError`."""
        login = self._login.prepare()
        networks = []

        def make_network(**settings: object) -> Any:
            selector = NetworkSelector(**settings)
            network = KafkaNetClient(selector, _Connections(selector, **settings))
            networks.append((selector, network))
            return network

        with self.explained():
            try:
                return kind(**self._config, **login, **config, kafka_client=make_network)
            except BaseException as error:
                # A constructor that raises leaves its thread and sockets behind.
                for selector, network in networks:
                    with suppress(Exception):
                        selector.stop()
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
            self._login.note_refusal()
            raise DeniedError(f"Kafka at {self.brokers} {self._describe_refusal()}") from error
        except errors.UnsupportedSaslMechanismError as error:
            raise DeniedError(
                f"Kafka at {self.brokers} does not offer {self.options.mechanism}: "
                "check kafka_mechanism"
            ) from error
        except errors.AuthorizationError as error:
            raise self.deny(action) from error
        except errors.IncompatibleBrokerVersion as error:
            raise UnavailableError(
                f"Kafka at {self.brokers} is too old, or is not a broker: "
                "Stepwatch needs Kafka 2.4 or later"
            ) from error
        except (errors.KafkaError, OSError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UnavailableError(f"cannot reach Kafka at {self.brokers}: {reason}") from error

    def deny(self, action: str) -> DeniedError:
        return DeniedError(f"Kafka at {self.brokers} does not permit {self._login.who} to {action}")

    def _describe_refusal(self) -> str:
        return f"refused the login of {self._login.who}: {self._login.advice}"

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
                        reason += f"; or it {self._describe_refusal()}"
            except ssl.SSLCertVerificationError as error:
                return DeniedError(
                    f"cannot trust the certificate of Kafka at {server} "
                    f"({error.verify_message}): check kafka_ca_file and the broker's name"
                )
            except (OSError, UnicodeError) as error:
                reason = reason or getattr(error, "strerror", None) or str(error)
        return UnavailableError(f"cannot reach Kafka at {self.brokers}: {reason}")


class _Connections(KafkaConnectionManager):  # type: ignore[misc]
    """Left alone, bootstrap tries a wrong password again and again, and reports a time-out."""

    _refusal: Exception | None = None

    def get_connection(self, *arguments: object, **options: object) -> Any:
        if self.bootstrapped:
            return super().get_connection(*arguments, **options)
        if self._refusal:
            raise self._refusal
        connection = super().get_connection(*arguments, **options)
        connection.init_future.add_errback(self._note_failure)
        return connection

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, _LOGIN_ERRORS):
            self._refusal = error


def _has_port(server: str) -> bool:
    port = server.rpartition(":")[2]
    return ":" in server and port.isdecimal() and int(port) < 1 << 16


def close_consumer(consumer: KafkaConsumer) -> None:
    """Commits nothing, and waits only briefly for brokers that are away."""
    with suppress(errors.KafkaError):
        consumer.close(autocommit=False, timeout_ms=1000)
