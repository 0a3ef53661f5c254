"""Envelopes a CPU-second through a gateway, beside a bare uvicorn app with httptools and uvloop.

    python -m benchmarks.gateway [--workers N] [--seconds N] [--rounds N]

Each worker has its own connection, shows a token, and sends one envelope a request: a step a second
and a heartbeat every ten. None obeys a pause, so no request holds more. The bare app reads the same
requests, and answers with fixed JSON. The servers take turns, and the broker's CPU is not counted.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks.fleet_load import Fleet
from benchmarks.http_workers import Crowd
from benchmarks.targets import report
from stepwatch.server.process import allow_many_files
from tests.support.broker import Broker
from tests.support.programs import free_port, wait_until
from tests.support.site import Site

TOKEN, WARM_UP_SECONDS = "a-token-for-this-benchmark", 2
BARE = """
import sys, uvicorn

HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"2")]

async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": b"{}"})

uvicorn.run(
    app, port=int(sys.argv[1]), http="httptools", loop="uvloop", ws="none", lifespan="off",
    access_log=False, log_level="warning", timeout_keep_alive=75,
)"""


def start_bare(stack):
    port = free_port()
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", BARE, str(port)]))
    stack.callback(process.kill)
    url = f"http://127.0.0.1:{port}"

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False)

    wait_until(answers)
    return url, psutil.Process(process.pid)


def start_gateway(site):
    service = site.start("gateway", env={"STEPWATCH_PUBLISH_TOKEN": TOKEN})
    return service.url, psutil.Process(service.process.pid)


async def measure(url, process, workers, seconds):
    """Envelopes a CPU-second, and how many were acknowledged in all."""
    crowd = Crowd(url, Fleet(workers, with_heartbeat=False), obeys_pause=False, token=TOKEN)

    async def send(numbers):
        began = time.monotonic()
        for second, number in enumerate(numbers):
            await crowd.run_second(number, began + second)
        await crowd.flush(60)
        return crowd.requests, sum(process.cpu_times()[:2])

    with closing(crowd):
        count_before, cpu_before = await send(range(WARM_UP_SECONDS))
        count, cpu = await send(range(WARM_UP_SECONDS, WARM_UP_SECONDS + seconds))
    return (count - count_before) / (cpu - cpu_before), count


def count_messages(site):
    with closing(site.transport.reader()) as reader:
        return sum(extent.end for extent in reader.extents().values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2_000)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    allow_many_files()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        broker = Broker(folder := Path(name))
        broker.start()
        stack.callback(broker.stop)
        sites = {
            "embedded": stack.enter_context(closing(Site(folder))),
            "Kafka": stack.enter_context(closing(Site(folder, broker.address))),
        }
        servers = {"bare": start_bare(stack)} | {n: start_gateway(s) for n, s in sites.items()}
        rates, counts = {name: [] for name in servers}, dict.fromkeys(servers, 0)
        for _ in range(given.rounds):
            for name, server in servers.items():
                rate, count = uvloop.run(measure(*server, given.workers, given.seconds))
                rates[name].append(rate)
                counts[name] += count
        for name, site in sites.items():
            assert count_messages(site) >= counts[name], f"{name} lacks what it acknowledged"
    for name, figures in rates.items():
        print(f"{name}, envelopes a CPU-second:", ", ".join(f"{rate:,.0f}" for rate in figures))
    bare = statistics.median(rates["bare"])
    met = [
        report(f"{name} over bare", statistics.median(rates[name]) / bare, least=0.33)
        for name in sites
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
