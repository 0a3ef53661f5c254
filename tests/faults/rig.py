"""An installation under load: two gateways, a consumer, publishers and their ledger."""

import shutil
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import chain

import httpx

from stepwatch.wire.envelope import TOPIC_SUFFIXES
from tests.faults.cluster import Cluster
from tests.faults.disk import open_disk
from tests.faults.episodes import SQL_RULE, Episodes
from tests.faults.kinds import AMID_ALERTS
from tests.faults.ledger import Ledger, compare
from tests.faults.publishers import Publishers
from tests.support.programs import ROOT, wait_until
from tests.support.site import Site

RETRY_SECONDS = 120
SETTINGS = {
    "STEPWATCH_ROLLUP_SECONDS": "0.3",
    "STEPWATCH_ALERT_SECONDS": "1",
    "STEPWATCH_RETENTION_SECONDS": "2",
    "STEPWATCH_STORE_MEMORY_MB": "256",
    "STEPWATCH_QUERY_MEMORY_MB": "256",
}
_NOT_EVALUATED = """
    SELECT 1 FROM internal.workers
    WHERE job LIKE 'alerts-%' AND (batch > (FROM internal.judged) OR (job, run, worker) IN (
        SELECT (job, run, worker) FROM internal.waiting_workers))"""


@contextmanager
def open_rig(folder, transport, seed):
    with ExitStack() as stack:
        cluster = None
        if transport == "kafka":
            cluster = stack.enter_context(closing(Cluster(folder / "kafka")))
            cluster.start()
        disk = stack.enter_context(closing(open_disk(folder / "data")))
        site = stack.enter_context(closing(Site(folder, cluster and cluster.address)))
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        rig = Rig(site, cluster, disk, client, seed)
        stack.enter_context(closing(rig.publishers))
        yield rig


class BaseRig:
    """What one store and a fleet have in common. A query goes to every store."""

    def __init__(self, site, client, config):
        self.site, self._client = site, client
        # The services run from a copy, so that a fault can ship a release with one more migration.
        self.release = site.folder / "release"
        for name in ("services", "migrations", "schemas"):
            shutil.copytree(ROOT / name, self.release / name)
        site.env = {k: v for k, v in site.env.items() if k != "PYTHONDONTWRITEBYTECODE"}
        site.env |= SETTINGS | {"PYTHONPATH": str(self.release / "services")}
        (site.folder / "rules.toml").write_text(config)
        site.env["STEPWATCH_CONFIG"] = str(site.folder / "rules.toml")
        self.consumers, self.gateways = [], []
        self.ledger = Ledger()

    def wait(self, condition):
        return wait_until(condition, RETRY_SECONDS)

    def _strike(self, fault, noise, jobs, chunks):
        """One fault while these jobs publish. Returns the seconds that recovery took."""
        self.publishers.publish_as(*jobs)
        self.await_rounds()
        self.publishers.send(chain(*chunks[:1]), noise)
        # Not a wait for anything: it draws the moment of the fault.
        time.sleep(noise.uniform(0, 0.5))
        fault(self, noise)
        began = time.monotonic()
        self.publishers.send(chain(*chunks[1:]), noise)
        self.await_rounds()
        self.settle()
        if chunks:
            self._await_alerts()
        return time.monotonic() - began

    def _send_until_alerts_open(self, chunks, noise):
        """Returns the chunks that remain."""
        count = noise.randint(3, 7)
        self.publishers.send(chain(*chunks[:count]), noise)
        self.wait(self.is_stored)
        self._await_alerts()
        return chunks[count:]

    def _await_alerts(self):
        self.wait(lambda: not self.query(_NOT_EVALUATED))
        self.wait(lambda: self.episodes.are_users_alerts_raised(self.query))

    def await_rounds(self):
        """Until every worker has had a round acknowledged."""
        before = self.publishers.rounds()
        self.wait(lambda: all(a > b for a, b in zip(self.publishers.rounds(), before, strict=True)))

    def settle(self):
        """Only watches: the rollups must come from the consumer's own schedule."""
        self.publishers.publish_as()
        self.wait(self.publishers.are_resting)
        self.wait(self.is_stored)
        self.wait(lambda: not self.query("SELECT 1 FROM internal.stale_minutes LIMIT 1"))
        self.wait(self.is_ready)
        compare("staged parts", self.query("SELECT producer_id, sequence FROM internal.parts"), [])

    def is_stored(self):
        return all(map(self.has_caught_up, self.consumers))

    def has_caught_up(self, consumer):
        answer = self.ask(consumer, "POST", "/v1/wait", json={"timeout_seconds": 5})
        return answer is not None and answer.json()["done"]

    def is_ready(self):
        return not any(map(self.find_problem, (*self.consumers, *self.gateways)))

    def find_problem(self, service):
        answer = self.ask(service, "GET", "/readyz")
        return "no answer" if answer is None else answer.json().get("detail")

    def ask(self, service, method, path, **request):
        """None while it does not listen. A service that ends by itself fails the suite."""
        assert service.process.poll() is None, service.log.read_text()
        try:
            answer = self._client.request(method, service.url + path, **request)
        except httpx.TransportError:
            return None
        assert answer.status_code != 500, service.log.read_text()
        return answer

    def send_query(self, consumer, sql):
        """The first answer that does not say to try again."""

        deadline = time.monotonic() + RETRY_SECONDS

        def attempt():
            answer = self.ask(consumer, "POST", "/v1/query", json={"sql": sql})
            if answer is not None and answer.status_code != 503:
                return answer
            assert time.monotonic() < deadline, answer and answer.text
            return None

        return self.wait(attempt)

    def query(self, sql):
        return [row for consumer in self.consumers for row in self.query_one(consumer, sql)]

    def query_one(self, consumer, sql):
        answer = self.send_query(consumer, sql)
        assert answer.status_code == 200, answer.text
        result = answer.json()
        assert not result["truncated"], sql
        return [tuple(row) for row in result["rows"]]

    def kill(self, service):
        assert service.process.poll() is None, service.log.read_text()
        service.process.kill()
        service.process.wait()

    def count_archived(self):
        """By each store."""
        archived = self.query("SELECT sum(row_count)::BIGINT FROM internal.archive_files")
        assert all(rows for (rows,) in archived), "the faults must fall among moves to the archive"
        return sum(rows for (rows,) in archived)


class Rig(BaseRig):
    def __init__(self, site, cluster, disk, client, seed):
        super().__init__(site, client, SQL_RULE)
        self.cluster, self.disk = cluster, disk
        self.topics = {key: f"{site.prefix}.{suffix}" for key, suffix in TOPIC_SUFFIXES.items()}
        self.consumer = site.start("consumer", wait=False)
        self.wait(self.is_ready)
        self.gateways = [site.start("gateway", wait=False) for _ in range(2)]
        self.wait(self.is_ready)
        self.episodes = Episodes(site.folder / "undisturbed")
        self.publishers = Publishers([g.url for g in self.gateways], self.ledger, seed)
        self._jobs = []

    @property
    def consumer(self):
        return self.consumers[0]

    @consumer.setter
    def consumer(self, service):
        self.consumers = [service]

    def run(self, fault, noise):
        """One fault under load, then the check. Returns the seconds that recovery took."""
        if self.cluster:
            self.cluster.start()
            self.cluster.leaders(list(self.topics.values()))
        chunks = self._open_alerts(noise) if fault in AMID_ALERTS else []
        self._jobs.append(f"fault-{len(self._jobs) + 1}")
        seconds = self._strike(fault, noise, self._jobs[-1:], chunks)
        self.ledger.check(self.query, self._jobs[-1:])
        self.episodes.check(self.query, last_only=True)
        return seconds

    def _open_alerts(self, noise):
        """Leaves some alerts open. Returns the chunks that remain."""
        chunks = self.episodes.begin_jobs(f"alerts-{len(self.episodes.jobs) + 1}")
        return self._send_until_alerts_open(chunks, noise)

    def count_failures(self, task):
        status = self.ask(self.consumer, "GET", "/v1/status").json()
        return next(each["failures"] for each in status["running"]["tasks"] if each["name"] == task)

    def restart(self, command, service):
        return self.site.start(command, port=service.port, wait=False)

    def finish(self):
        """Checks every job once more. Returns how many rows are in the archive."""
        self.ledger.check(self.query)
        self.episodes.check(self.query)
        return self.count_archived()
