"""The delivery pass: queue, send, record."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from weakref import WeakKeyDictionary

from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import AlertSettings, Receiver
from stepwatch.alerts.notify.cancel import cancel_silenced, cancel_unopened
from stepwatch.alerts.notify.delivery import Delivery, Outcome
from stepwatch.alerts.notify.groups import queue_due
from stepwatch.alerts.notify.messages import Message, read_messages, save_messages
from stepwatch.alerts.notify.senders import find_fault, receiver_name
from stepwatch.alerts.silences import IN_FORCE, Scope
from stepwatch.errors import UsageError
from stepwatch.store.database import Store

log = logging.getLogger(__name__)

_GIVE_UP_AFTER = timedelta(days=1)
_KEEP_FOR = timedelta(days=7)
_WAIT_SECONDS = 3

_OLDEST = "SELECT min(queued_at) < $pruned, bool_or(state = 'queued') FROM internal.outbox"
# A firing group's rows stay, since they say who is owed its resolution.
_PRUNE = """
    DELETE FROM internal.outbox
    WHERE queued_at < $pruned AND (job, run, rule, started_at) NOT IN (
        SELECT (job, run, rule, seen_at) FROM internal.alert_groups)"""
_EXPIRED = "FROM internal.outbox WHERE state = 'queued' AND queued_at <= $expired"
_DUE = """
    FROM internal.outbox
    WHERE next_attempt_at <= $now AND serial IN (
        SELECT min(serial) FROM internal.outbox WHERE state = 'queued'
        GROUP BY receiver, job, run, rule)
    QUALIFY row_number() OVER (PARTITION BY receiver ORDER BY next_attempt_at, serial) <= 200
    ORDER BY next_attempt_at, serial"""

# A send may outlast its pass. Calling that a failure would repeat every message to a receiver that
# is merely slow, so a later pass collects the outcome.
_deliveries: WeakKeyDictionary[Store, dict[str, Delivery]] = WeakKeyDictionary()


def check_receivers(receivers: Sequence[Receiver]) -> None:
    """Raises `UsageError` for a URL that cannot work, without showing it. Sends nothing."""
    for number, receiver in enumerate(receivers, 1):
        if fault := find_fault(receiver):
            raise UsageError(f"the url of alerts.notify entry {number} ({receiver.type}) {fault}")


def notify(store: Store, settings: AlertSettings, now: datetime, public_url: str) -> None:
    """One pass. Call it from one thread at a time; it waits at most three seconds for receivers.

    A receiver's failure is recorded, not raised. A crash between sending and recording sends the
    message again, with the same id.
    """
    receivers = {receiver_name(receiver): receiver for receiver in settings.notify}
    deliveries = _deliveries.setdefault(store, {})
    _record(store, deliveries, now)
    with store.transaction() as db:
        if receivers:
            silences = [Scope(*row) for row in db.execute(IN_FORCE, {"now": now}).fetchall()]
            cancel_silenced(db, silences, sending_to=deliveries)
            queue_due(db, settings, silences, now, public_url)
        due = _find_due(db, now)
    batches = defaultdict(list)
    for message in due:
        if message.receiver in receivers and message.receiver not in deliveries:
            batches[message.receiver].append(message)
    for name, batch in batches.items():
        deliveries[name] = Delivery(receivers[name], batch, now)
    deadline = time.monotonic() + _WAIT_SECONDS
    for name in batches:
        deliveries[name].wait(deadline - time.monotonic())
    _record(store, deliveries, now)


def _find_due(db: DuckDBPyConnection, now: datetime) -> list[Message]:
    """Also retires what is too old to send or to keep."""
    [(any_old, any_queued)] = db.execute(_OLDEST, {"pruned": now - _KEEP_FOR}).fetchall()
    if any_queued:
        _give_up(db, now)
        cancel_unopened(db)
    if any_old:
        db.execute(_PRUNE, {"pruned": now - _KEEP_FOR})
    return read_messages(db, _DUE, now=now) if any_queued else []


def _give_up(db: DuckDBPyConnection, now: datetime) -> None:
    if expired := read_messages(db, _EXPIRED, expired=now - _GIVE_UP_AFTER):
        save_messages(db, [message.given_up() for message in expired])
        names = ", ".join(sorted({message.receiver for message in expired}))
        log.error("gave up on notifications to %s after a day: %d lost", names, len(expired))


def _record(store: Store, deliveries: dict[str, Delivery], now: datetime) -> None:
    finished: dict[str, list[Outcome]] = {}
    for name, delivery in deliveries.items():
        if (outcomes := delivery.outcomes(now)) is not None:
            finished[name] = outcomes
    if not finished:
        return
    with store.transaction() as db:
        save_messages(db, [m.attempted(error, now) for o in finished.values() for m, error in o])
    for name, outcomes in finished.items():
        del deliveries[name]
        for error in {error for m, error in outcomes if error and error != m.last_error}:
            log.warning("cannot notify %s, and will try again: %s", name, error)
