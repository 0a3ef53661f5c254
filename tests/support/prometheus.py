"""A real Prometheus on loopback."""

import json
import re
import subprocess

import httpx

from tests.support.programs import ROOT, free_port, need, request

DEPLOY = ROOT / "deploy" / "prometheus"


class Prometheus:
    """The example's settings, aimed at our own services and at no Alertmanager."""

    def __init__(self, folder, services):
        targets = json.dumps([f"127.0.0.1:{service.port}" for service in services])
        config = re.sub(
            r"alerting:.*?\n\n", "", (DEPLOY / "prometheus.yml").read_text(), flags=re.S
        )
        config = config.replace('["127.0.0.1:6063"]', targets).replace("30s", "1s")
        (folder / "prometheus.yml").write_text(
            config.replace("rules.yml", str(DEPLOY / "rules.yml"))
        )
        self.address = f"127.0.0.1:{free_port()}"
        self.process = subprocess.Popen(
            [
                need("prometheus"),
                f"--config.file={folder}/prometheus.yml",
                f"--storage.tsdb.path={folder}/tsdb",
                f"--web.listen-address={self.address}",
            ]
        )

    def call(self, path, **params):
        """The answer's data, or None while Prometheus is starting. A refused query fails."""
        assert self.process.poll() is None
        url = f"http://{self.address}/api/v1/{path}"
        try:
            reply = request("GET", url, params=params)
        except httpx.TransportError:
            return None
        assert not reply.is_client_error, reply.text
        return reply.json()["data"] if reply.is_success else None

    def ask(self, query):
        data = self.call("query", query=query)
        return data["result"] if data else []

    def close(self):
        self.process.kill()
        self.process.wait()
