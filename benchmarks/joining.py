"""What each way of joining adds to a real small training step, beside traceml-ai and wandb.

All ways of one framework are alive at once and take turns, so they meet the same machine. A way's
cost is the median, over turns, of its mean step less that of the unwatched job in the same round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.targets import report
from tests.support.programs import ROOT, free_port
from tests.support.site import COMMAND, Site

TARGET_MICROS = 150
PROGRAM = ROOT / "benchmarks" / "programs" / "timed" / "small_step.py"
RIVALS_BIN = ROOT / ".tools" / "rivals" / "bin"
RIVALS = ("traceml", "wandb")
WAYS = {
    "pytorch": ("step", "iterate", "run", *RIVALS),
    "lightning": ("callback", "run"),
    "trainer": ("callback", "run"),
    "keras": ("callback", "run"),
}
# Long enough to include the work that each tool does in the background.
TURN_SECONDS = 1.0
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT / "services"),
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Job:
    def __init__(self, framework, way, folder, env):
        folder.mkdir()
        for name in ("asked", "told"):
            os.mkfifo(folder / name)
        python = sys.executable if framework == "keras" else RIVALS_BIN / "python"
        command = [python, PROGRAM, framework, way, folder]
        if way == "run":
            command = [*COMMAND, "run", "--job", f"{framework}-run", "--", *command]
        elif way == "traceml":
            ports = f"--aggregator-port={free_port()}", f"--master-port={free_port()}"
            command = [RIVALS_BIN / "traceml", "run", *ports, PROGRAM, "--args", *command[2:]]
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
        self.asked = (folder / "asked").open("w", buffering=1)
        self.told = (folder / "told").open()

    def take_steps(self, count):
        """Returns the seconds that each took."""
        print(count, file=self.asked)
        answer = self.told.readline()
        assert answer, self.log.read_text()
        return json.loads(answer)

    def close(self):
        self.asked.close()
        self.told.close()
        self.process.wait(120)


def measure(framework, folder, env, rounds):
    """Each way's microseconds a step in each round, with `none` for the unwatched job."""
    with ExitStack() as started:
        jobs = {
            way: started.enter_context(closing(Job(framework, way, folder / way, env)))
            for way in ("none", *WAYS[framework])
        }
        for job in jobs.values():
            job.take_steps(500)
        count = int(TURN_SECONDS / jobs["none"].take_steps(500))
        return [
            {way: job.take_steps(count) * 1e6 for way, job in jobs.items()} for _ in range(rounds)
        ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--frameworks", nargs="+", default=list(WAYS), choices=list(WAYS))
    parser.add_argument("--starts", type=int, default=3, help="times that every job is started")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    met = []
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        gateway = site.start("gateway")
        env = site.env | ENVIRONMENT
        env |= {"STEPWATCH_URL": gateway.url, "STEPWATCH_SPOOL": f"{folder}/spool"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        for framework in arguments.frameworks:
            rounds = []
            for _ in range(arguments.starts):
                place = Path(tempfile.mkdtemp(dir=folder))
                rounds += measure(framework, place, env, arguments.rounds)
            alone = statistics.median(times["none"] for times in rounds)
            print(f"{framework}: a step takes {alone:.0f} µs unwatched")
            added = {
                way: statistics.median(times[way] - times["none"] for times in rounds)
                for way in WAYS[framework]
            }
            rivals = {way: added.pop(way) for way in RIVALS if way in added}
            for way, micros in rivals.items():
                print(f"  {way} adds {micros:.0f} µs")
            most = round(min([TARGET_MICROS, *rivals.values()]))
            met += [report(f"  {way}, µs added", added[way], most=most) for way in added]
        stored = site.sql("""
            SELECT job, (SELECT count(*) FROM metrics m WHERE m.job = steps.job AND name = 'loss')
                        / count(*) AS losses
            FROM steps GROUP BY job""")
    assert len(stored) == len(met), stored
    assert all(row["losses"] > 0.99 for row in stored), stored
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
