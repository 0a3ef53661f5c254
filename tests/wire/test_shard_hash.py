import json
import re
import subprocess
from collections import Counter

from stepwatch.wire.shards import find_shard, find_topic_shard, shard_prefix
from tests.support.programs import ROOT, need

PAGE = (ROOT / "docs/shards.md").read_text()
SIZES = [int(size) for size in re.findall(r"\| of (\d+) ", PAGE)]
VECTORS = {
    job: [int(shard) for shard in shards.split("|")]
    for job, shards in re.findall(r"(?m)^\| `(.+)` \| ([\d |]+) \|$", PAGE)
}


def test_documented_vectors_hold():
    assert len(VECTORS) == 5
    assert {job: [find_shard(job, size) for size in SIZES] for job in VECTORS} == VECTORS


def test_documented_node_code_gives_the_same(tmp_path):
    [code] = re.findall(r"(?s)```js\n(.*?)```", PAGE)
    each = f"{json.dumps(list(VECTORS))}.map(job => {SIZES}.map(size => findShard(job, size)))"
    (script := tmp_path / "hash.mjs").write_text(f"{code}\nconsole.log(JSON.stringify({each}));")
    printed = subprocess.run([need("node"), script], capture_output=True, check=True).stdout
    assert json.loads(printed) == list(VECTORS.values())


def test_jobs_spread_evenly_and_move_only_to_new_shards():
    homes = [(find_shard(f"job{n}", 3), find_shard(f"job{n}", 5)) for n in range(20_000)]
    assert all(new in (old, 3, 4) for old, new in homes)
    assert all(3_750 < count < 4_250 for count in Counter(new for _, new in homes).values())


def test_topic_names_its_shard():
    for prefix in ("stepwatch", "odd.shard-7"):
        topics = [f"{shard_prefix(prefix, shard)}.steps" for shard in (0, 1, 12)]
        assert [find_topic_shard(prefix, topic) for topic in topics] == [0, 1, 12]
