"""A user's Spark SQL, run on a Spark Connect server over views of the lake.

Importing this imports PySpark. The text is sent as it was written.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import grpc
import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException, PySparkException
from pyspark.errors.exceptions.connect import SparkConnectGrpcException
from pyspark.logger import PySparkLogger
from pyspark.sql.connect import functions
from pyspark.sql.connect.client import DefaultChannelBuilder
from pyspark.sql.connect.client.retries import DefaultPolicy
from pyspark.sql.connect.session import SparkSession
from pyspark.sql.connect.window import Window
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import ArrayType, StructType

from stepwatch.errors import BadInputError, StepwatchError, UnavailableError, UsageError

_CONNECT_SECONDS = 5
# About ten seconds of retries. By default, PySpark waits ten minutes for a server that has gone.
_RETRIES = DefaultPolicy(max_retries=6, max_backoff=3000)
_SESSION = {
    "spark.sql.session.timeZone": "UTC",
    # Or Spark would replace `${...}` in the text, even inside a string.
    "spark.sql.variable.substitute": "false",
    # Binds parameters in the plan. The newer way edits the text, and Delta's parser leaves it out.
    "spark.sql.legacy.parameterSubstitution.constantsOnly": "true",
}
_DESCRIBES = re.compile(r"\s*(desc|describe|show)\b", re.IGNORECASE)
# Spark's grammar allows only a query after this, and nothing is run.
_CHECK = "DESCRIBE QUERY\n"
_PLACE = re.compile(r"\bline (\d+),? pos (\d+)")


@dataclass(frozen=True)
class View:
    schema: pa.Schema
    # The Delta table's folder or URL. None if it has not been published yet.
    location: str | None


@contextmanager
def stream_from_spark(
    address: str, views: Mapping[str, View], sql: str, params: Mapping[str, Any]
) -> Iterator[pa.RecordBatchReader]:
    """In a session of its own. Leaving the block ends that session, and the query with it."""
    if not sql.strip():
        raise BadInputError("there is nothing to run: write a query")
    values = _bind(params)
    channel = _parse_address(address)
    with _open_session(channel) as session:
        with _explained(channel.endpoint, "Spark cannot read the lake"):
            for key, value in _SESSION.items():
                session.conf.set(key, value)
            for name, view in views.items():
                _create_view(session, name, view)
        with _explained(channel.endpoint):
            _check(session, sql)
            answer = _execute_bound(session, sql, values) if values else session.sql(sql)
            schema = to_arrow_schema(answer.schema, timezone="UTC")

        def read() -> Iterator[pa.RecordBatch]:
            # The public calls either hold the whole result, or make a Python object of each value.
            with _explained(channel.endpoint):
                plan = answer._plan.to_proto(session.client)
                for part in session.client.to_table_as_iterator(plan, {}):
                    if isinstance(part, pa.Table):
                        yield from part.rename_columns(schema.names).cast(schema).to_batches()

        with closing(read()) as batches:  # type: ignore[type-var]
            yield pa.RecordBatchReader.from_batches(schema, batches)


def _parse_address(address: str) -> Any:
    try:
        return DefaultChannelBuilder(address)
    except (PySparkException, ValueError):
        # Not quoted and not chained, since it can hold a token.
        raise UsageError("a Spark Connect address has the form sc://HOST:PORT") from None


@contextmanager
def _open_session(channel: Any) -> Iterator[Any]:
    with channel.toChannel() as probe:
        ready = grpc.channel_ready_future(probe)
        try:
            ready.result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            ready.cancel()
            raise UnavailableError(
                f"no Spark Connect server answers at {channel.endpoint}"
            ) from None
    # The builder and `stop` would change which session the rest of the program uses.
    session = SparkSession(connection=channel)
    session.client.set_retry_policies([_RETRIES])
    try:
        yield session
    finally:
        session.client.set_retry_policies([])
        with suppress(PySparkException, grpc.RpcError):
            session.client.release_session()
        session.client.close()


def _create_view(session: Any, name: str, view: View) -> None:
    columns = from_arrow_schema(view.schema).toNullable()
    if view.location is None:
        rows = session.range(0).select()
    else:
        rows = session.read.format("delta").load(re.sub("^s3://", "s3a://", view.location))
    # An older release may have published fewer columns.
    present = set(rows.columns)
    values = [
        functions.col(column.name)
        if column.name in present
        else functions.lit(None).cast(column.dataType).alias(column.name)
        for column in columns
    ]
    rows = rows.select(*values)
    if name == "silences":
        # Every shard holds a copy of each.
        copies = Window.partitionBy("id").orderBy(functions.desc("created_at"), "ends_at")
        numbered = rows.withColumn("copy", functions.row_number().over(copies))
        rows = numbered.where("copy = 1").drop("copy")
    rows.createTempView(name)


def _check(session: Any, sql: str) -> None:
    """Spark would run an INSERT, a DELETE or a VACUUM as readily as a SELECT."""
    if _DESCRIBES.match(sql):
        return
    try:
        session.sql(_CHECK + sql)
    except ParseException as error:
        reason = _PLACE.sub(lambda at: f"line {int(at[1]) - 1}, pos {at[2]}", _summarize(error))
        raise BadInputError(
            f"{reason}. Only one SELECT can be run, in Spark SQL, with :name for a parameter"
        ) from error
    except AnalysisException:
        # It is a query, so the real run may report what is wrong with it.
        pass


def _execute_bound(session: Any, sql: str, values: Mapping[str, Any]) -> Any:
    """Through session variables. With Delta's parser, Spark Connect loses a query's parameters."""
    using = []
    for place, (name, value) in enumerate(values.items()):
        variable = _declare(session, f"stepwatch_parameter_{place}", value)
        using.append(f"{variable} AS {_quote(name)}")
    text = _declare(session, "stepwatch_query", functions.lit(sql))
    return session.sql(f"EXECUTE IMMEDIATE {text} USING {', '.join(using)}")


def _declare(session: Any, variable: str, value: Any) -> str:
    [column] = session.range(0).select(value).schema
    session.sql(f"DECLARE VARIABLE {variable} {_name_type(column.dataType)}")
    session.sql(f"SET VARIABLE {variable} = :value", {"value": value})
    return variable


def _name_type(kind: Any) -> str:
    if isinstance(kind, ArrayType):
        return f"ARRAY<{_name_type(kind.elementType)}>"
    if isinstance(kind, StructType):
        fields = (f"{_quote(field.name)}: {_name_type(field.dataType)}" for field in kind)
        return f"STRUCT<{', '.join(fields)}>"
    return str(kind.simpleString())


def _quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _bind(params: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in params.items():
        try:
            values[name] = _to_literal(value)
        except (PySparkException, ValueError, OverflowError) as error:
            raise BadInputError(f"cannot bind :{name}: {_summarize(error)}") from error
    return values


def _to_literal(value: Any) -> Any:
    match value:
        case list():
            return functions.array(*map(_to_literal, value))
        case dict():
            return functions.struct(*(_to_literal(v).alias(str(k)) for k, v in value.items()))
        case datetime(tzinfo=None):
            # PySpark would take it as this machine's time.
            return functions.lit(value.replace(tzinfo=UTC))
        case UUID():
            return functions.lit(str(value))
        case int() if not -(2**63) <= value < 2**63:
            # Such as an address in `ptr`, which is a decimal in the lake.
            return functions.lit(Decimal(value))
    return functions.lit(value)


@contextmanager
def _explained(endpoint: str, failure: str | None = None) -> Iterator[None]:
    """With `failure`, what Spark refuses is no fault of the user's query."""

    def hide(record: object) -> bool:
        return False

    # PySpark would also print each error, with the JVM's stack.
    log = PySparkLogger.getLogger("SQLQueryContextLogger")
    log.addFilter(hide)
    try:
        yield
    except (PySparkException, grpc.RpcError) as error:
        reason = _summarize(error)
        explained: StepwatchError = BadInputError(reason)
        if _is_outage(error):
            explained = UnavailableError(f"Spark at {endpoint} failed: {reason}")
        elif failure:
            explained = UnavailableError(f"{failure}: {reason}")
        raise explained from error
    finally:
        log.removeFilter(hide)


def _is_outage(error: Exception) -> bool:
    """What the server itself raised comes back as a subclass, or with the status INTERNAL."""
    if isinstance(error, SparkConnectGrpcException):
        is_plain = type(error) is SparkConnectGrpcException
        return is_plain and error.getGrpcStatusCode() != grpc.StatusCode.INTERNAL
    return isinstance(error, grpc.RpcError) or "RETRIES_EXCEEDED" in str(error)


def _summarize(error: Exception) -> str:
    """Without the plan and the JVM's stack, which follow the first line."""
    text = str(error).strip()
    if details := re.search(r'^\tdetails = "(.*)', text, re.MULTILINE):
        return details[1].rstrip('"')
    return text.partition("\n")[0].rstrip(";. ")
