"""Writes what this release stores to tests/data/releases/, for every later release to open.

    python -m tests.store.write_release

Run it once for each version, before releasing it. Never write a released version's file again.
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import closing
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

from stepwatch.alerts.silences import Silence, save_silence
from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.spool import Spool
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.backup import stream_backup
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from tests.support.fleet_history import fill_fleet_history
from tests.support.history import END, START, fill_history
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.programs import DATA
from tests.support.snapshot import read_as_text

RELEASES = DATA / "releases"
DESTINATION = Destination("url", "http://127.0.0.1:6063")


def write(root):
    with closing(Pipeline(root / "data")) as pipeline:
        fill_history(pipeline)
        fill_fleet_history(pipeline)
        stats = RunMetadata.FromString((DATA / "mlp_bfc-train-step1.pb").read_bytes()).step_stats
        for seconds in (0, 1100):
            pipeline.send_trace(stats, make_step(seconds, seconds), origin=Origin("mlp", "a", "0"))
        pipeline.put_raw(b"junk")
        pipeline.drain()
        save_silence(pipeline.store, Silence(job="resnet", ends_at=END))
        Retention(pipeline.store).run(Ages(0, 0), START + timedelta(minutes=14))
        (root / "tables.json").write_text(json.dumps(read_as_text(pipeline.store)))
        (root / "backup.tar").write_bytes(b"".join(stream_backup(pipeline.store)))

        def seal(run):
            return seal_steps(pipeline.sealer, [make_step()], Origin("waiting", run, "0"))

        pipeline.publisher.publish([seal("on a topic")])
        spool = Spool(root / "spool", DESTINATION, 1 << 20)
        spool.open()
        spool.add(seal("in the spool"), records=1)
        spool.close()


def main():
    target = RELEASES / f"{version('stepwatch')}.tar.xz"
    # A fixed, neutral place, since the store's views name it.
    root = Path(tempfile.gettempdir(), "stepwatch-release")
    root.mkdir()
    try:
        write(root)
        with tarfile.open(target, "w:xz") as tar:
            tar.add(root, ".")
    finally:
        shutil.rmtree(root)
    print(f"{target.name}: {target.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
