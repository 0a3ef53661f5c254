"""A real Spark on loopback: a standalone master, two workers and a Spark Connect server."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pyspark

from tests.support.broker import fetch_jars, find_java
from tests.support.programs import free_port, wait_until

HOME, HERE = Path(pyspark.__file__).parent, Path(__file__).parent
WORKERS = ("worker-1", "worker-2")
JAVA_FLAGS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=256m"
SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    # Answers are in UTC whatever the cluster's zone is.
    "spark.sql.session.timeZone": "Asia/Kolkata",
    "spark.ui.enabled": "false",
    "spark.master.rest.enabled": "false",
    "spark.executor.memory": "768m",
    "spark.driver.extraJavaOptions": JAVA_FLAGS,
    "spark.executor.extraJavaOptions": JAVA_FLAGS,
    # Enough to spread every stage over both workers. The defaults are 200 and 50.
    "spark.sql.shuffle.partitions": 4,
    "spark.databricks.delta.snapshotPartitions": 2,
    "spark.sql.adaptive.coalescePartitions.enabled": "false",
}


class Cluster:
    def __init__(self, folder):
        self._folder, self._processes = folder, {}
        self.address = None

    def start(self, s3=None):
        master_port, port = free_port(), free_port()
        master = f"spark://127.0.0.1:{master_port}"
        jars = [*fetch_jars(HERE / "delta-pom.xml").iterdir()]
        settings = SETTINGS | {"spark.master": master, "spark.connect.grpc.binding.port": port}
        if s3:
            jars += fetch_jars(HERE / "s3-pom.xml").iterdir()
            settings |= _describe_s3(s3.environment)
        # Without `local:`, each worker would be sent a copy.
        settings["spark.jars"] = ",".join(f"local:{jar}" for jar in sorted(jars))
        lines = (f"{name} {value}\n" for name, value in settings.items())
        (self._folder / "spark-defaults.conf").write_text("".join(lines))

        self._start_daemon("master", "master.Master", "--port", str(master_port))
        self._wait(lambda: _listens(master_port))
        for name in WORKERS:
            sizes = ["--cores", "1", "--memory", "1g", "--work-dir", self._folder / name]
            self._start_daemon(name, "worker.Worker", *sizes, master)
        server = "org.apache.spark.sql.connect.service.SparkConnectServer"
        self._start("connect", "spark-submit", "--class", server, "spark-internal")
        ready = "Successfully registered with driver"
        self._wait(lambda: _listens(port) and all(ready in self._read_log(w) for w in WORKERS))
        self.address = f"sc://127.0.0.1:{port}"

    def _start_daemon(self, name, main, *arguments):
        # A master or a worker cannot run without its web page.
        local = ["--host", "127.0.0.1", "--webui-port", str(free_port())]
        self._start(name, "spark-class", f"org.apache.spark.deploy.{main}", *local, *arguments)

    def _start(self, name, program, *arguments):
        environment = {
            "PATH": f"{Path(find_java()).parent}{os.pathsep}{os.environ['PATH']}",
            "SPARK_HOME": HOME,
            "SPARK_SCALA_VERSION": "2.13",
            "SPARK_CONF_DIR": self._folder,
            "SPARK_LOCAL_DIRS": self._folder,
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_DAEMON_MEMORY": "1500m" if name == "connect" else "256m",
            "SPARK_DAEMON_JAVA_OPTS": JAVA_FLAGS,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                [HOME / "bin" / program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=environment,
                # A worker's executor is in its group, and is stopped with it.
                process_group=0,
            )

    def _wait(self, condition):
        def check():
            for name, process in self._processes.items():
                log = self._folder / f"{name}.log"
                assert process.poll() is None, f"Spark's {name} ended:\n{log.read_text()[-4000:]}"
            return condition()

        wait_until(check, 300)

    def _read_log(self, worker):
        return "".join(path.read_text() for path in self._folder.glob(f"{worker}/*/*/stderr"))

    def count_tasks(self):
        """How many each worker's executor has finished, by its own log."""
        return {name: self._read_log(name).count("Executor: Finished task") for name in WORKERS}

    def list_open_addresses(self):
        """Where any of its processes listens, other than on loopback."""
        roots = [psutil.Process(process.pid) for process in self._processes.values()]
        processes = roots + [child for root in roots for child in root.children(recursive=True)]
        sockets = [found for process in processes for found in process.net_connections("tcp")]
        addresses = [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]
        assert len(addresses) >= len(processes)
        return [a for a in addresses if not ip_address(a.ip.removeprefix("::ffff:")).is_loopback]

    def stop(self):
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes.values():
            process.wait()


@contextmanager
def open_cluster(folder, s3=None):
    folder.mkdir()
    cluster = Cluster(folder)
    try:
        cluster.start(s3)
        yield cluster
    finally:
        cluster.stop()


def _describe_s3(environment):
    settings = {
        "endpoint": environment["AWS_ENDPOINT_URL"],
        "endpoint.region": environment["AWS_REGION"],
        "path.style.access": "true",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "access.key": environment["AWS_ACCESS_KEY_ID"],
        "secret.key": environment["AWS_SECRET_ACCESS_KEY"],
    }
    return {f"spark.hadoop.fs.s3a.{name}": value for name, value in settings.items()}


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
