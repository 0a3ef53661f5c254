"""Real Apache Kafka brokers on loopback, from Maven Central's jars, with their default limits."""

import base64
import hashlib
import re
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.programs import ROOT, free_port, missing, need, wait_until

POM = Path(__file__).with_name("kafka-pom.xml")
OLD_POM = Path(__file__).with_name("kafka-old-pom.xml")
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


def fetch_jars(source=POM):
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    folder = ROOT / ".tools" / f"{source.name.partition('-')[0]}-{digest}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            jars = Path(scratch, "jars")
            pom = Path(scratch, "pom.xml")
            pom.write_bytes(source.read_bytes())
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
            subprocess.run([need("mvn"), "-q", "-B", "-f", pom, *goal], check=True)
            jars.rename(folder)
    return folder


class JavaServer:
    def __init__(self, folder, command, ports):
        self._command, self._ports, self._log = command, ports, folder / "server.log"

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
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


def _java(pom):
    return [find_java(), "-Xmx1g", *JAVA_FLAGS, "-cp", f"{fetch_jars(pom)}/*"]


def _write_settings(folder, settings):
    path = folder / "server.properties"
    path.write_text(
        "offsets.topic.replication.factor=1\n"
        "offsets.topic.num.partitions=1\n"
        "transaction.state.log.replication.factor=1\n"
        "transaction.state.log.min.isr=1\n"
        "transaction.state.log.num.partitions=1\n"
        f"log.dirs={folder / 'logs'}\n{settings}"
    )
    return path


class Broker(JavaServer):
    """Node 1, which is its own controller, or node 2 beside the broker that it `joins`."""

    def __init__(self, folder, more_listeners=(), more_settings="", format_flags=(), joins=None):
        self.address = f"127.0.0.1:{free_port()}"
        listeners = [f"PLAINTEXT://{self.address}", *more_listeners]
        if joins:
            self.controller, self.cluster = joins.controller, joins.cluster
            role = "process.roles=broker\nnode.id=2\n"
        else:
            self.controller = f"127.0.0.1:{free_port()}"
            self.cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            listeners.append(f"CONTROLLER://{self.controller}")
            role = "process.roles=broker,controller\nnode.id=1\n"
        settings = _write_settings(
            folder,
            f"{role}controller.quorum.voters=1@{self.controller}\n"
            f"listeners={','.join(listeners)}\n"
            f"controller.listener.names=CONTROLLER\n{more_settings}",
        )
        java = _java(POM)
        tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster}", *format_flags]
        subprocess.run([*java, *tool, "-c", settings], check=True, capture_output=True)
        ports = [int(listener.rpartition(":")[2]) for listener in listeners]
        super().__init__(folder, [*java, "kafka.Kafka", settings], ports)


@contextmanager
def old_broker(folder):
    """The address of a Kafka from before topic ids, with the ZooKeeper that it needs."""
    java, keeper_port, port = _java(OLD_POM), free_port(), free_port()
    (keeper := folder / "zookeeper").mkdir()
    (keeper / "zoo.cfg").write_text(
        f"dataDir={keeper}\nclientPort={keeper_port}\nclientPortAddress=127.0.0.1\n"
        "admin.enableServer=false\n"
    )
    settings = _write_settings(
        folder,
        f"zookeeper.connect=127.0.0.1:{keeper_port}\nlisteners=PLAINTEXT://127.0.0.1:{port}\n",
    )
    keeper_main = ["org.apache.zookeeper.server.ZooKeeperServerMain", keeper / "zoo.cfg"]
    with ExitStack() as stack:
        for server in (
            JavaServer(keeper, [*java, *keeper_main], [keeper_port]),
            JavaServer(folder, [*java, "kafka.Kafka", settings], [port]),
        ):
            server.start()
            stack.callback(server.stop)
        yield f"127.0.0.1:{port}"
