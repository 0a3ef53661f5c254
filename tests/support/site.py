"""One installation as a user has it: a data folder, a transport, and real commands."""

import json
import os
import subprocess
import sys
import textwrap
import uuid

import httpx

import stepwatch
from stepwatch.topics.transport import Transport
from tests.support.programs import ROOT, free_port, request, wait_until

COMMAND = [sys.executable, "-m", "stepwatch"]


class Service:
    def __init__(self, site, command, arguments, port, env):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc = env.get("STEPWATCH_GRPC", f"127.0.0.1:{free_port()}")
        self.log = site.folder / f"{command}-{uuid.uuid4().hex[:6]}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, command, "--http", f"127.0.0.1:{self.port}", *arguments],
                env=site.env | env | {"STEPWATCH_GRPC": self.grpc},
                stdout=log,
                stderr=log,
            )

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return request("GET", f"{self.url}/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def post(self, path, **options):
        return request("POST", self.url + path, **options)

    def read_metrics(self):
        return request("GET", f"{self.url}/metrics").text

    def rows(self, sql, **params):
        return stepwatch.query(sql, params, url=self.url).to_pylist(maps_as_pydicts="strict")

    def settle(self):
        waited = self.post("/v1/wait", json={"run_jobs": True, "timeout_seconds": 55})
        assert waited.json()["done"], self.log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class Site:
    def __init__(self, folder, kafka=None):
        self.folder = folder
        self.data = folder / "data"
        self.kafka = kafka
        self.prefix = f"test-{uuid.uuid4().hex[:8]}"
        self.transport = Transport(kafka, self.data, self.prefix)
        self.env = os.environ | {
            "STEPWATCH_DATA": str(self.data),
            "STEPWATCH_KAFKA": kafka or "",
            "STEPWATCH_TOPIC_PREFIX": self.prefix,
            "STEPWATCH_GRPC": "127.0.0.1:0",
        }
        self._services = []
        self._jobs = []

    def start(self, command="serve", *arguments, port=None, wait=True, env=None):
        service = Service(self, command, arguments, port, env or {})
        self._services.append(service)
        if wait:
            wait_until(service.is_ready)
        return service

    def run(self, *arguments, status=0, env=None, **options):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == status, done.stderr
        return done

    def job(self, program, python=sys.executable, env=None, launcher=(), **options):
        """Start a user's program, which imports Stepwatch from the checkout."""
        script = self.folder / f"job_{uuid.uuid4().hex[:6]}.py"
        script.write_text(textwrap.dedent(program))
        env = self.env | {"PYTHONPATH": str(ROOT / "services")} | (env or {})
        process = subprocess.Popen([python, *launcher, script], env=env, text=True, **options)
        self._jobs.append(process)
        return process

    def sql(self, query):
        return json.loads(self.run("sql", query, "--format", "json").stdout)

    def close(self):
        for process in self._jobs + [service.process for service in self._services]:
            process.kill()
            process.wait()
