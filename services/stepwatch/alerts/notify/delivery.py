"""Sends one receiver's batch on a thread of its own, so that a slow receiver holds up no other."""

import threading
import time
from collections.abc import Sequence
from datetime import datetime

from stepwatch.alert_settings import Receiver
from stepwatch.alerts.notify.messages import Message
from stepwatch.alerts.notify.senders import open_sender
from stepwatch.errors import UnavailableError

Outcome = tuple[Message, str | None]

# The rest of a batch waits for a later pass, so that outcomes are stored as they come.
_BATCH_SECONDS = 2
# A reply that trickles in never trips a socket's time-out.
_ABANDON_SECONDS = 120


class Delivery:
    """Starts at once, and never touches the store."""

    def __init__(self, receiver: Receiver, batch: Sequence[Message], now: datetime) -> None:
        self._receiver = receiver
        self._batch = batch
        self._started_at = now
        self._errors: list[str | None] = []
        self._thread = threading.Thread(target=self._send, name="notify", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        self._thread.join(max(seconds, 0))

    def outcomes(self, now: datetime) -> list[Outcome] | None:
        """Each message that was tried, with its error if it had one. None while still at work."""
        if not self._thread.is_alive():
            errors = self._errors
        elif (now - self._started_at).total_seconds() >= _ABANDON_SECONDS:
            errors = [*self._errors, f"no answer in {_ABANDON_SECONDS} seconds"]
        else:
            return None
        return list(zip(self._batch, errors, strict=False))

    def _send(self) -> None:
        try:
            with open_sender(self._receiver, self._started_at) as send:
                deadline = time.monotonic() + _BATCH_SECONDS
                for message in self._batch:
                    try:
                        send(message)
                    except UnavailableError as error:
                        self._errors.append(str(error))
                    else:
                        self._errors.append(None)
                    if time.monotonic() > deadline:
                        break
        except Exception as error:
            # Its text and traceback could quote the URL.
            self._errors.append(f"sending failed ({type(error).__name__})")
