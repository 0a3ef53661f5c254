"""Three real Kafka brokers on loopback, each also a KRaft controller."""

import subprocess
import uuid
from contextlib import closing
from subprocess import PIPE, STDOUT

from kafka import KafkaAdminClient, KafkaProducer
from kafka.errors import KafkaError

from tests.support.broker import JAVA_FLAGS, fetch_jars, find_java
from tests.support.programs import free_port, wait_until

NODES = (1, 2, 3)
# A dead broker is noticed in three seconds, not nine.
SHARED = """
process.roles=broker,controller
controller.listener.names=CONTROLLER
default.replication.factor=3
min.insync.replicas=2
offsets.topic.num.partitions=1
log.cleaner.dedupe.buffer.size=4194304
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=3000
"""


class Cluster:
    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self._java = [find_java(), "-Xmx384m", *JAVA_FLAGS, "-cp", f"{fetch_jars()}/*"]
        self._processes = {}
        self._addresses = {node: f"127.0.0.1:{free_port()}" for node in NODES}
        self.address = ",".join(self._addresses.values())
        controllers = {node: f"127.0.0.1:{free_port()}" for node in NODES}
        voters = ",".join(f"{node}@{address}" for node, address in controllers.items())
        tool = [*self._java, "kafka.tools.StorageTool", "format"]
        tool.append(f"--cluster-id={uuid.uuid4().hex[:21]}A")
        for node in NODES:
            self._settings(node).write_text(
                f"{SHARED}node.id={node}\n"
                f"controller.quorum.voters={voters}\n"
                f"listeners=PLAINTEXT://{self._addresses[node]},CONTROLLER://{controllers[node]}\n"
                f"log.dirs={folder / str(node)}\n"
            )
        formats = [
            subprocess.Popen([*tool, "-c", self._settings(node)], stdout=PIPE, stderr=STDOUT)
            for node in NODES
        ]
        for process in formats:
            output, _ = process.communicate()
            assert process.returncode == 0, output

    def _settings(self, node):
        return self._folder / f"{node}.properties"

    def start(self):
        """Starts the brokers that are down, and waits until all three are members."""
        down = [node for node in NODES if node not in self._processes]
        for node in down:
            with (self._folder / f"{node}.log").open("a") as log:
                self._processes[node] = subprocess.Popen(
                    [*self._java, "kafka.Kafka", self._settings(node)], stdout=log, stderr=log
                )
        if down:
            self._wait(lambda admin: len(admin.describe_cluster()["brokers"]) == len(NODES))

    def kill(self, *nodes):
        processes = [self._processes.pop(node) for node in nodes]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def leaders(self, topics):
        """Each partition's leader, once every partition has three replicas in sync."""

        def find(admin):
            partitions = [p for topic in admin.describe_topics(topics) for p in topic["partitions"]]
            whole = all(len(p["isr_nodes"]) == len(NODES) for p in partitions)
            return whole and [p["leader_id"] for p in partitions]

        return self._wait(find)

    def put_raw(self, messages):
        """Writes (topic, bytes) as a foreign program would. Returns where each one went."""
        with closing(KafkaProducer(bootstrap_servers=self._living(), acks="all")) as producer:
            sent = [producer.send(topic, value, b"junk") for topic, value in messages]
            return [(at.topic, at.partition, at.offset) for at in (s.get(60) for s in sent)]

    def _living(self):
        for node, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{node}.log").read_text()
        return [self._addresses[node] for node in self._processes]

    def _wait(self, question):
        def ask():
            try:
                with closing(KafkaAdminClient(bootstrap_servers=self._living())) as admin:
                    return question(admin)
            except KafkaError:
                return None

        return wait_until(ask, 180)

    def close(self):
        self.kill(*self._processes)
