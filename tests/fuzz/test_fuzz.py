import json
import subprocess
import sys

from tests.support.programs import ROOT


def test_spoiled_inputs_are_read_or_cleanly_refused():
    """In a process of its own, which caps its memory and its time."""
    command = [sys.executable, "-m", "tests.fuzz.fuzz", "--cases", "500"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    for outcome in ("import_file: refused", "import_file: went through", "dead letters"):
        assert outcomes[outcome] > 50
    assert outcomes["steps stored"] > 200
