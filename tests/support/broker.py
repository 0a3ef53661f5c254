"""A real Apache Kafka broker on loopback, from Maven Central's jars, with its default limits."""

import base64
import hashlib
import re
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.support.programs import ROOT, free_port, missing, need, wait_until

POM = Path(__file__).with_name("kafka-pom.xml")
JAVA_FLAGS = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
]


def find_java():
    java = need("java")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if not version or int(version[1]) < 17:
        missing("Kafka needs Java 17 or later")
    return java


def fetch_jars():
    folder = ROOT / ".tools" / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            jars = Path(scratch, "jars")
            pom = Path(scratch, "pom.xml")
            pom.write_bytes(POM.read_bytes())
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
            subprocess.run([need("mvn"), "-q", "-B", "-f", pom, *goal], check=True)
            jars.rename(folder)
    return folder


class Broker:
    def __init__(self, folder, more_listeners=(), more_settings="", format_flags=()):
        self._java = [find_java(), "-Xmx1g", *JAVA_FLAGS, "-cp", f"{fetch_jars()}/*"]
        self.address, controller = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        listeners = [f"PLAINTEXT://{self.address}", f"CONTROLLER://{controller}", *more_listeners]
        self._ports = [int(listener.rpartition(":")[2]) for listener in listeners]
        self._log = folder / "broker.log"
        self._settings = folder / "server.properties"
        self._settings.write_text(
            "process.roles=broker,controller\n"
            "node.id=1\n"
            f"controller.quorum.voters=1@{controller}\n"
            f"listeners={','.join(listeners)}\n"
            "controller.listener.names=CONTROLLER\n"
            "offsets.topic.replication.factor=1\n"
            "offsets.topic.num.partitions=1\n"
            "transaction.state.log.replication.factor=1\n"
            "transaction.state.log.min.isr=1\n"
            "transaction.state.log.num.partitions=1\n"
            f"log.dirs={folder / 'logs'}\n"
            f"{more_settings}"
        )
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", *format_flags]
        subprocess.run([*self._java, *tool, "-c", self._settings], check=True, capture_output=True)

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._java, "kafka.Kafka", self._settings], stdout=log, stderr=log
            )
        # Listeners open one by one, and the first answers even if a later one ends the broker.
        wait_until(lambda: all(self._listens(port) for port in self._ports), 120)

    def _listens(self, port):
        self._check_alive()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def _check_alive(self):
        status = self.process.poll()
        assert status is None, f"the broker ended with {status}:\n{self._log.read_text()}"

    def stop(self):
        if self.process.returncode is None:
            self._check_alive()
        self.process.kill()
        self.process.wait()
