"""A fleet under load: a broker, two gateways, three shards, and their lake on an S3 server."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import chain

import httpx
import pyarrow as pa
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition

from stepwatch.store.selection import PUBLIC_COLUMNS
from stepwatch.wire import envelope as wire
from stepwatch.wire.shards import find_shard, shard_prefix
from tests.faults.commit_proxy import CommitProxy
from tests.faults.episodes import SQL_RULE, WholeJobEpisodes
from tests.faults.fleet_kinds import AMID_ALERTS
from tests.faults.lake import Copies, Lake
from tests.faults.ledger import MismatchError, compare
from tests.faults.publishers import Publishers
from tests.faults.rare_rows import make_rare_parcels
from tests.faults.rig import BaseRig
from tests.faults.workload import Workload
from tests.support.broker import Broker
from tests.support.programs import free_port
from tests.support.receivers import Webhook
from tests.support.s3 import S3Server
from tests.support.site import Site

SHARDS = 3
# Three stores share the machine, so each gets less load and fewer passes than one store does.
ROUND_SECONDS = 6
SETTINGS = {
    "STEPWATCH_SHARDS": str(SHARDS),
    "STEPWATCH_LAKE_SECONDS": "5",
    "STEPWATCH_ROLLUP_SECONDS": "4",
    "STEPWATCH_ALERT_SECONDS": "3",
    "STEPWATCH_RETENTION_SECONDS": "20",
    # A worker that sends debug tensors counts as running for this long after its last.
    "STEPWATCH_LOST_SECONDS": "1",
}
CONFIG = """
[alerts]
group_seconds = 0
[[alerts.notify]]
type = "webhook"
url = "{}"
"""


@contextmanager
def open_fleet(folder, seed):
    with ExitStack() as stack:
        for name in ("s3", "kafka"):
            (folder / name).mkdir()
        s3 = S3Server(folder / "s3")
        stack.callback(_stop, s3)
        starting = stack.enter_context(ThreadPoolExecutor(1)).submit(s3.start)
        broker = Broker(folder / "kafka")
        stack.callback(_stop, broker)
        broker.start()
        proxy = stack.enter_context(CommitProxy(s3.endpoint))
        webhook = stack.enter_context(Webhook())
        producer = KafkaProducer(bootstrap_servers=broker.address, acks="all")
        stack.enter_context(closing(producer))
        site = stack.enter_context(closing(Site(folder, broker.address)))
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        fleet = Fleet(site, client, s3, proxy, producer, webhook, seed)
        stack.enter_context(closing(fleet.publishers))
        stack.enter_context(closing(fleet.copies))
        starting.result()
        yield fleet


def _stop(server):
    if hasattr(server, "process"):
        server.stop()


class Fleet(BaseRig):
    def __init__(self, site, client, s3, proxy, producer, webhook, seed):
        super().__init__(site, client, CONFIG.format(webhook.url) + SQL_RULE)
        self.s3, self.proxy, self.lake, self._producer = s3, proxy, Lake(s3), producer
        self._ports = [free_port() for _ in range(SHARDS)]
        site.env = {k: v for k, v in site.env.items() if not k.startswith("AWS_")}
        site.env |= SETTINGS | s3.environment
        site.env |= {
            "AWS_ENDPOINT_URL": proxy.endpoint,
            "STEPWATCH_LAKE": self.lake.url,
            "STEPWATCH_SHARD_URLS": ",".join(f"http://127.0.0.1:{port}" for port in self._ports),
        }
        self.gateways = [site.start("gateway", wait=False) for _ in range(2)]
        self.episodes = WholeJobEpisodes(site.folder / "undisturbed")
        self.wait(self.is_ready)
        self._make_gap()
        self.consumers = [self._start_shard(shard) for shard in range(SHARDS)]
        self.wait(self.is_ready)
        self.copies = Copies(sorted({row[0] for row in self.query(PUBLIC_COLUMNS)}))
        self._earlier_jobs, self._unchecked, self._numbers = [], [], itertools.count(1)
        urls = [gateway.url for gateway in self.gateways]
        self.publishers = Publishers(urls, self.ledger, seed, self._misroute, ROUND_SECONDS)

    def _make_gap(self):
        at = self._producer.send(f"{self.site.prefix}.steps", b"gone").get(60)
        with closing(KafkaAdminClient(bootstrap_servers=self.site.kafka)) as admin:
            admin.delete_records({TopicPartition(at.topic, at.partition): at.offset + 1})

    def describe_shard(self, shard):
        """The variables of its consumer, and of commands that work on its folder."""
        return {"STEPWATCH_SHARD": str(shard), "STEPWATCH_DATA": str(self.site.data / str(shard))}

    def _start_shard(self, shard):
        env = self.describe_shard(shard)
        return self.site.start("consumer", port=self._ports[shard], wait=False, env=env)

    def restart(self, shard):
        self.consumers[shard] = self._start_shard(shard)

    def _name_jobs(self, kind):
        """A new job for each shard, in their order."""
        names = (f"{kind}-{number}" for number in self._numbers)
        return [next(n for n in names if find_shard(n, SHARDS) == shard) for shard in range(SHARDS)]

    def send_short_job(self, shard, noise):
        """Three runs, which fill almost every table, and then nothing more. Returns its name."""
        job, workload = self._name_jobs("short")[shard], Workload("0", noise)
        parcels = chain(workload.next_round(job), workload.next_round(job), make_rare_parcels(job))
        self.publishers.send(parcels, noise)
        self._unchecked.append(job)
        return job

    def _misroute(self, parcel, noise):
        """As a producer would that has the wrong hash, or the wrong number of shards."""
        envelope = wire.parse(parcel.body)
        shard = (find_shard(parcel.job, SHARDS) + noise.randrange(1, SHARDS)) % SHARDS
        topic = f"{shard_prefix(self.site.prefix, shard)}.{wire.TOPIC_SUFFIXES[envelope.topic]}"
        key = "\0".join((envelope.job, envelope.run, envelope.worker)).encode()
        *_, at = [self._producer.send(topic, part, key).get(60) for part in wire.split(envelope)]
        self.ledger.note("envelopes put on a wrong shard's topics")
        return at.topic, at.partition, at.offset

    def is_stored(self):
        """Twice, since a shard may pass messages on to one that has already answered."""
        return super().is_stored() and super().is_stored()

    def settle(self):
        super().settle()
        self.wait(lambda: not self.query("SELECT 1 FROM workers WHERE status = 'running'"))

    def run(self, fault, noise):
        return self.run_in_turn([fault], noise)

    def run_in_turn(self, faults, noise):
        """Faults under load, then the check. Returns the seconds that recovery took."""

        def strike(fleet, noise):
            for fault in faults:
                fault(fleet, noise)

        chunks = self._open_alerts(noise) if set(faults) & set(AMID_ALERTS) else []
        # Its rows and rollups are in the lake already, and many are in the archive.
        late = noise.sample(self._earlier_jobs, min(len(self._earlier_jobs), 1))
        jobs = self._name_jobs("fault")
        self._earlier_jobs += jobs
        self._unchecked = jobs + late
        self._silence(jobs[0])
        seconds = self._strike(strike, noise, jobs + late, chunks)
        began = time.monotonic()
        self.await_published()
        seconds += time.monotonic() - began
        self.check(self._unchecked)
        return seconds

    def _open_alerts(self, noise):
        """Leaves some alerts open on every shard. Returns the chunks that remain."""
        earlier, *chunks = self.episodes.begin_jobs(*self._name_jobs("alerts"))
        for parcel in earlier:
            self.ledger.acknowledge(parcel, self._misroute(parcel, noise))
        self.wait(self.is_stored)
        return self._send_until_alerts_open(chunks, noise)

    def _silence(self, job):
        silence = {"job": job, "ends_at": (datetime.now(UTC) + timedelta(hours=1)).isoformat()}
        answer = self.ask(self.consumers[0], "POST", "/v1/silences", json=silence)
        assert answer.status_code == 200, answer.text

    def await_published(self, *shards):
        """Only watches: the lake must come from the consumers' own schedules."""
        now = datetime.now(UTC)
        for shard in shards or range(SHARDS):
            self.wait(lambda shard=shard: self.lake.is_published(shard, now))

    def check(self, jobs=None):
        """The lake, as the shards last claimed it, against the ledger and the stores."""
        with ThreadPoolExecutor(1) as pool:
            published = pool.submit(self.lake.read_tables, self.copies.tables)
            self._copy_stores()
            self.copies.copy_lake(published.result())
        self.ledger.check(self.copies.query, jobs)
        self.episodes.check(self.copies.query)
        self.copies.check_placement(SHARDS)
        self.wait(self._is_lake_equal)

    def _is_lake_equal(self):
        """A store at rest still sends notifications, say. A difference counts once it does not."""
        with suppress(MismatchError):
            self.copies.check_equal()
            return True
        self.await_published()
        self.copies.copy_lake(self.lake.read_tables(self.copies.tables))
        if self._copy_stores():
            return False
        self.copies.check_equal()
        return True

    def _copy_stores(self):
        def read(shard, table):
            body = {"sql": f"FROM {table}"}
            answer = self.ask(self.consumers[shard], "POST", "/v1/query/stream", json=body)
            assert answer.status_code == 200, answer.text
            return pa.ipc.open_stream(answer.content).read_all()

        return self.copies.copy_stores(read, SHARDS)

    def finish(self):
        """Checks every job once more, and asks as a user does. Returns the archive's rows."""
        self.ledger.check(self.copies.query)
        counts = self.copies.count_rows()
        assert all(counts.values()), f"an empty table is equal for nothing: {counts}"
        # Every shard has a copy of each silence, and the query shows one.
        counts["silences"] //= SHARDS
        sql = " UNION ALL ".join(f"SELECT '{table}', count(*) FROM {table}" for table in counts)
        lines = self.site.run("sql", "--lake", sql, "--format", "csv").stdout.splitlines()
        compare("counts by `sql --lake`", lines[1:], [f"{t},{n}" for t, n in counts.items()])
        self.ledger.sent["rows in the lake"] = sum(counts.values())
        for log in self.site.folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), log
        return self.count_archived()
