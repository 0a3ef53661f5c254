import asyncio
import threading

import pytest

from stepwatch.errors import BadInputError, BusyError, UnavailableError
from stepwatch.gateway.batcher import Batcher


class SlowTopics:
    """Each commit waits for leave. A request's outcome is the request itself, or its error."""

    def __init__(self):
        self.batches = []
        self.began, self.may_commit = threading.Semaphore(0), threading.Semaphore(0)

    def submit(self, requests, report):
        self.batches.append(list(requests))
        self.began.release()
        assert self.may_commit.acquire(timeout=60)
        for index, request in enumerate(requests):
            if request == ["outage"]:
                raise UnavailableError("the disk is gone")
            report(index, BadInputError("too large") if request == ["bad"] else request)

    async def await_commit(self):
        assert await asyncio.to_thread(self.began.acquire, timeout=60)


def test_requests_that_wait_share_a_commit_and_each_has_its_own_outcome():
    async def main():
        batcher = Batcher(topics := SlowTopics(), turn_seconds=600)
        first = batcher.publish(["first"])
        await topics.await_commit()
        requests = [["a", "b"], ["bad"], ["abandoned"], ["c"], ["outage"]]
        answers = [batcher.publish(request) for request in requests]
        answers.pop(2).cancel()
        assert not first.done()
        topics.may_commit.release()
        assert await first == ["first"]
        await topics.await_commit()
        assert not any(answer.done() for answer in answers)
        topics.may_commit.release()
        both, bad, last, outage = await asyncio.gather(*answers, return_exceptions=True)
        assert (both, last) == (["a", "b"], ["c"])
        assert (type(bad), type(outage)) == (BadInputError, UnavailableError)
        assert topics.batches == [[["first"]], requests]

    asyncio.run(main())


def test_request_that_waits_too_long_is_refused_and_never_published():
    async def main():
        batcher = Batcher(topics := SlowTopics(), turn_seconds=0.05)
        stuck = batcher.publish(["stuck"])
        await topics.await_commit()
        with pytest.raises(BusyError) as refusal:
            await batcher.publish(["late"])
        assert refusal.value.retry_seconds == 2
        topics.may_commit.release(2)
        assert await stuck == ["stuck"]
        assert await batcher.publish(["next"]) == ["next"]
        assert topics.batches == [[["stuck"]], [["next"]]]

    asyncio.run(main())
