"""Thousands of workers in one process, each sending over HTTP as the real client does.

A worker has a connection of its own and one request in flight. It sends an envelope for each step,
and one for a heartbeat every ten seconds. It obeys `Retry-After`, and the server's pause.
"""

import asyncio
import random
import time
from collections import deque
from itertools import islice
from urllib.parse import urlsplit

import httptools

from stepwatch.wire.batches import BATCH_TYPE, PAUSE_HEADER
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS, Envelopes
from stepwatch.wire.v1.payload_pb2 import STATUS_RUNNING, Heartbeat, Payload

HEARTBEAT_SECONDS, ENVELOPES_AT_ONCE, TICKS = 10, 64, 500
HEAD = (
    "POST /v1/envelopes HTTP/1.1\r\nHost: {host}\r\nAccept-Encoding: identity\r\n"
    "Content-Length: %d\r\nContent-Type: %b\r\n{token}\r\n"
)
PAUSE = PAUSE_HEADER.lower().encode()


class Worker(asyncio.Protocol):
    def __init__(self, crowd):
        self.spool = deque()
        """The time, the envelope and the number of steps, for each that is not acknowledged."""
        self._crowd, self._loop = crowd, asyncio.get_running_loop()
        self._transport = self._timer = self._connecting = None
        self._in_flight = self._pause = self._paused_until = self._busy_until = 0

    def add(self, envelope, steps):
        self.spool.append((time.monotonic(), envelope, steps))
        if not steps:
            self._paused_until = 0

    def send(self):
        if self._in_flight or self._connecting or not self.spool:
            return
        paused_until = self._paused_until if self._crowd.is_running else 0
        if (delay := max(paused_until, self._busy_until) - time.monotonic()) > 0:
            self._timer = self._timer or self._loop.call_later(delay + 0.001, self._wake)
        elif self._transport is None:
            self._connecting = self._loop.create_task(self._connect())
        else:
            self._post()

    def _wake(self):
        self._timer = None
        self.send()

    async def _connect(self):
        try:
            await self._loop.create_connection(lambda: self, *self._crowd.address)
        except OSError:
            self._refused(1)
        self._connecting = None
        self.send()

    def _post(self):
        if self._timer:
            self._timer = self._timer.cancel()
        waiting = [item[1] for item in islice(self.spool, ENVELOPES_AT_ONCE if self._pause else 1)]
        if len(waiting) > 1:
            body, kind = Envelopes(envelopes=waiting).SerializeToString(), BATCH_TYPE.encode()
        else:
            body, kind = waiting[0].SerializeToString(), b"application/x-protobuf"
        self._in_flight, self._headers = len(waiting), {}
        self._is_all = len(waiting) == len(self.spool)
        # In two writes, as http.client does.
        self._transport.write(self._crowd.head % (len(body), kind))
        self._transport.write(body)

    def _refused(self, seconds):
        self._crowd.refusals += 1
        self._in_flight = 0
        self._busy_until = time.monotonic() + seconds + random.random() / 4

    def connection_made(self, transport):
        self._transport, self._parser = transport, httptools.HttpResponseParser(self)

    def connection_lost(self, error):
        self._transport = None
        if self._in_flight:
            self._refused(0)
            self.send()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_header(self, name, value):
        self._headers[name.lower()] = value

    def on_message_complete(self):
        crowd = self._crowd
        if self._parser.get_status_code() == 200:
            crowd.requests += 1
            crowd.steps += sum(self.spool.popleft()[2] for _ in range(self._in_flight))
            self._in_flight = 0
            if crowd.obeys_pause:
                self._pause = float(self._headers.get(PAUSE, 0))
                seconds = self._pause * random.uniform(0.8, 1.2) * self._is_all
                self._paused_until = time.monotonic() + seconds
        else:
            self._refused(float(self._headers.get(b"retry-after", 1)))
        self.send()

    def close(self):
        if self._transport:
            self._transport.close()


class Crowd:
    """`steps` and `requests` count those that the server has acknowledged."""

    def __init__(self, url, fleet, obeys_pause=True, token=None):
        parts = urlsplit(url)
        self.address, self.obeys_pause = (parts.hostname, parts.port), obeys_pause
        bearer = f"Authorization: Bearer {token}\r\n" if token else ""
        self.head = HEAD.format(host=parts.netloc, token=bearer).encode()
        self.steps = self.requests = self.refusals = 0
        self.is_running = False
        self._fleet = fleet
        self._workers = [(Worker(self), *worker[:2]) for worker in fleet.workers]

    async def run_second(self, number, began):
        """Each worker takes a step, at its own moment of the second from `began`."""
        self.is_running = True
        for tick in range(TICKS):
            await asyncio.sleep(max(began + tick / TICKS - time.monotonic(), 0))
            now = time.time()
            for place, (worker, origin, sealer) in enumerate(self._workers[tick::TICKS], tick):
                worker.add(self._fleet.seal(origin, sealer, number, now), 1)
                if (number + place) % HEARTBEAT_SECONDS == 0:
                    beat = Heartbeat(at_micros=int(now * 1e6), status=STATUS_RUNNING)
                    worker.add(sealer.seal(origin, TOPIC_STEPS, Payload(heartbeat=beat)), 0)
                worker.send()

    def measure_wait(self):
        """The age in seconds of the oldest unsent envelope, as a mean over the workers."""
        now = time.monotonic()
        ages = (now - worker.spool[0][0] for worker, *_ in self._workers if worker.spool)
        return sum(ages) / len(self._workers)

    async def flush(self, seconds):
        self.is_running = False
        async with asyncio.timeout(seconds):
            while waiting := [worker for worker, *_ in self._workers if worker.spool]:
                for worker in waiting:
                    worker.send()
                    await asyncio.sleep(0)
                await asyncio.sleep(0.05)

    def close(self):
        for worker, *_ in self._workers:
            worker.close()
