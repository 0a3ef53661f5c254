"""Workers that post to the gateways, and send again whatever was not acknowledged."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import httpx

from tests.faults.workload import Workload

WORKERS = 3
ROUND_SECONDS = 0.15
RETRY_SECONDS = 0.1
REPEAT_SHARE = 0.1
MISROUTED_SHARE = 0.2


class Publishers:
    def __init__(self, urls, ledger, seed, misroute=None, round_seconds=ROUND_SECONDS):
        """`misroute` puts a parcel on a wrong shard's topics, past the gateways."""
        self._urls, self._ledger = urls, ledger
        self._misroute, self._round_seconds = misroute, round_seconds
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._jobs = ()
        self._busy = set()
        self._rounds = [0] * WORKERS
        self._client = httpx.Client(trust_env=False, timeout=60)
        self._pool = ThreadPoolExecutor(WORKERS)
        self._workers = [
            self._pool.submit(self._work, worker, random.Random(f"{seed}/{worker}"))
            for worker in range(WORKERS)
        ]

    def publish_as(self, *jobs):
        """A round covers every job. With none, each worker rests after its present round."""
        with self._lock:
            self._jobs = jobs

    def rounds(self):
        """How many each worker has had acknowledged. Raises what ended a worker."""
        for worker in self._workers:
            if worker.done():
                worker.result()
        return list(self._rounds)

    def are_resting(self):
        self.rounds()
        with self._lock:
            return not self._busy

    def send(self, parcels, noise):
        """From the calling thread, in order, until each is acknowledged."""
        for parcel in parcels:
            self._ledger.acknowledge(parcel, self._deliver(parcel, noise))

    def _work(self, worker, noise):
        workload, routes = Workload(str(worker), noise), random.Random(noise.random())
        while not self._closed.wait(self._round_seconds):
            with self._lock:
                if not (jobs := self._jobs):
                    continue
                self._busy.add(worker)
            for parcel in chain.from_iterable(map(workload.next_round, jobs)):
                self._ledger.acknowledge(parcel, self._route(parcel, routes))
                if not parcel.is_bad and (noise.random() < REPEAT_SHARE or parcel.in_parts):
                    self._route(parcel, routes)
                    self._ledger.note("envelopes sent again on purpose")
            with self._lock:
                self._rounds[worker] += 1
                self._busy.remove(worker)

    def _route(self, parcel, routes):
        """A bad envelope goes the right way, since the ledger must know its letter's position."""
        if self._misroute and not parcel.is_bad and routes.random() < MISROUTED_SHARE:
            return self._misroute(parcel, routes)
        return self._deliver(parcel, routes)

    def _deliver(self, parcel, routes):
        while True:
            url = f"{routes.choice(self._urls)}/v1/envelopes"
            try:
                answer = self._client.post(url, content=parcel.body)
            except httpx.TransportError:
                pass
            else:
                if answer.status_code == 200:
                    [at] = answer.json()["positions"]
                    return at["topic"], at["partition"], at["offset"]
                assert answer.status_code in (429, 503), answer.text
            self._ledger.note_failure(parcel)
            if self._closed.wait(RETRY_SECONDS):
                raise InterruptedError

    def close(self):
        self._closed.set()
        self._pool.shutdown()
        self._client.close()
