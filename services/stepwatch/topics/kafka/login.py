"""TLS and the ways to log in to Kafka, as kafka-python's settings."""

import logging
import ssl

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import DeniedError, UnavailableError, UsageError
from stepwatch.topics.kafka.oauth import EndpointTokens, FileTokens, Tokens


class Login:
    """No SASL. Each kind raises `UsageError` at construction for settings that can never work."""

    who = "this client"
    advice = "check kafka_mechanism"

    def prepare(self) -> dict[str, object]:
        """kafka-python's settings for a new client. It may block, and raise `UnavailableError`.

        Credentials are tried here, since kafka-python would report their lack as a time-out.
        """
        return {}

    def note_refusal(self) -> None:
        """The brokers did not accept the credentials."""


class _Secret(str):
    """kafka-python logs its whole configuration at DEBUG."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'***'"


class _PasswordLogin(Login):
    advice = "check kafka_username, kafka_password and kafka_mechanism"

    def __init__(self, options: KafkaOptions) -> None:
        if not options.username or not options.password:
            raise UsageError(
                f"kafka_security={options.security} needs kafka_username and kafka_password"
            )
        self.who = repr(options.username)
        self._options = options

    def prepare(self) -> dict[str, object]:
        return {
            "sasl_mechanism": self._options.mechanism,
            "sasl_plain_username": self._options.username,
            "sasl_plain_password": _Secret(self._options.password),
        }


class _OAuthLogin(Login):
    advice = "check the token's expiry, issuer, audience and scope, and kafka_oauth_extensions"

    def __init__(self, options: KafkaOptions) -> None:
        self._tokens: Tokens
        if bool(options.oauth_url) == bool(options.oauth_token_file):
            raise UsageError(
                "kafka_mechanism=OAUTHBEARER needs either kafka_oauth_url or kafka_oauth_token_file"
            )
        if options.oauth_token_file:
            self.who = f"the token in {options.oauth_token_file}"
            self._tokens = FileTokens(options)
        elif options.oauth_client_id and options.oauth_client_secret:
            self.who = repr(options.oauth_client_id)
            tls = _trust(options.ca_file)
            tls.load_default_certs()
            self._tokens = EndpointTokens(options, tls)
        else:
            raise UsageError(
                "kafka_oauth_url needs kafka_oauth_client_id and kafka_oauth_client_secret"
            )

    def prepare(self) -> dict[str, object]:
        self._tokens.token()
        return {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": self._tokens}

    def note_refusal(self) -> None:
        self._tokens.forget()


class _IamLogin(Login):
    """kafka-python signs each login with the credentials that botocore finds at that moment."""

    who = "this AWS identity"
    advice = "check the AWS credentials and region, and that they allow kafka-cluster:Connect"

    def __init__(self, options: KafkaOptions) -> None:
        if options.security != "SASL_SSL":
            raise UsageError("kafka_mechanism=AWS_MSK_IAM needs kafka_security=SASL_SSL")
        try:
            from botocore.session import Session
        except ImportError:
            raise UsageError(
                "kafka_mechanism=AWS_MSK_IAM needs botocore: pip install botocore"
            ) from None
        self._make_session = Session

    def prepare(self) -> dict[str, object]:
        from botocore import exceptions

        try:
            session = self._make_session()
            if not session.get_config_variable("region"):
                raise DeniedError("AWS_MSK_IAM needs the cluster's region: set AWS_DEFAULT_REGION")
            if (credentials := session.get_credentials()) is None:
                raise DeniedError(
                    "AWS_MSK_IAM found no AWS credentials in the environment, a profile or a role"
                )
            credentials.get_frozen_credentials()
        except (
            exceptions.BotoCoreError,
            exceptions.ClientError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            # Its text can quote a credentials file, or a credential program's output.
            raise UnavailableError(
                f"cannot load the AWS credentials ({type(error).__name__}): "
                "`aws sts get-caller-identity` says more"
            ) from None
        return {"sasl_mechanism": "AWS_MSK_IAM"}


_LOGINS = {"OAUTHBEARER": _OAuthLogin, "AWS_MSK_IAM": _IamLogin}


def choose_login(options: KafkaOptions) -> Login:
    if not options.security.startswith("SASL"):
        if options.mechanism in _LOGINS:
            raise UsageError(f"kafka_mechanism={options.mechanism} needs kafka_security=SASL_SSL")
        return Login()
    if options.mechanism != "OAUTHBEARER" and (options.oauth_url or options.oauth_token_file):
        raise UsageError("the kafka_oauth settings need kafka_mechanism=OAUTHBEARER")
    # At DEBUG, these two print every request, the login among them.
    for name in ("kafka.net.connection", "kafka.protocol.parser"):
        logging.getLogger(name).addFilter(_is_above_debug)
    return _LOGINS.get(options.mechanism, _PasswordLogin)(options)


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG


def make_tls(options: KafkaOptions) -> ssl.SSLContext:
    """For the brokers."""
    context = _trust(options.ca_file)
    if not options.ca_file:
        context.load_default_certs()
    if options.cert_file:
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(options.cert_file, options.key_file, password="")
        except OSError as error:
            raise UsageError(
                f"cannot load kafka_cert_file {options.cert_file} with its unencrypted key: "
                f"{error.strerror}"
            ) from error
    return context


def _trust(ca_file: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise UsageError(f"cannot load kafka_ca_file {ca_file}: {error.strerror}") from error
    return context
