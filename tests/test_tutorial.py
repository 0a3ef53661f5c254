"""Follows docs/tutorial.md with its own script, commands and fix, and checks the output shown.

The install is left out, and each run is stopped once it has shown what the page says.
"""

import os
import re
import shlex
import subprocess
import time
from contextlib import contextmanager

from tests.support.programs import ROOT, torch_python, wait_until
from tests.support.site import COMMAND

PAGE = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def arguments(command):
    program, *rest = shlex.split(command)
    assert program == "stepwatch"
    return rest


def without_figures(text):
    """Line numbers stay, as in `train.py:15`."""
    masked = re.sub(r"(?<![:\d])\d+([.,]\d+)*( [KMG]iB)?", "N", text)
    return re.sub(r"[\s─]+", " ", masked).strip()


def wait_for_rows(server, sql, **params):
    def ask():
        # The wait is long, and a query twenty times a second would cost more than the script.
        time.sleep(1)
        return server.rows(sql, **params)

    return wait_until(ask, seconds=240)


@contextmanager
def running(command, env):
    process = subprocess.Popen([*COMMAND, *arguments(command)], env=env)
    try:
        yield
    finally:
        process.terminate()
        process.wait(60)


def test_tutorial_finds_the_leak_and_shows_that_the_fix_worked(site, tmp_path):
    _install, serve, run_leaky, alerts, run_fixed, compare, sql, clean_up = blocks("sh")
    shown_alert, shown_comparison, shown_rows = map(without_figures, blocks("text"))
    [script], [fix] = blocks("python"), blocks("diff")
    path = f"{torch_python().parent}{os.pathsep}{os.environ['PATH']}"
    server = site.start(*arguments(serve), env={"STEPWATCH_ALERT_SECONDS": "2"})
    site.env |= {"STEPWATCH_URL": server.url, "PATH": path, "OMP_NUM_THREADS": "1"}

    def output(command):
        return without_figures(site.run(*arguments(command)).stdout)

    (tmp_path / "train.py").write_text(script)
    with running(run_leaky, site.env):
        named = "FROM alerts WHERE state = 'firing' AND cause_line IS NOT NULL"
        [alert] = wait_for_rows(server, named)
        printed = output(alerts)
    # The forecast, and which allocator shows the leak best, depend on the machine.
    assert shown_alert[: shown_alert.index(" firing")] in printed
    assert "memory_growth train leaky" in printed
    assert shown_alert[shown_alert.index("train.py:") :].split(" It is allocated")[0] in printed

    removed, added = (line[1:] for line in fix.splitlines())
    (tmp_path / "train.py").write_text(script.replace(removed, added))
    with running(run_fixed, site.env):
        later = "FROM steps WHERE run = 'fixed' AND step = $step"
        wait_for_rows(server, later, step=alert["fired_step"] + 20)
    server.settle()
    found = server.rows("SELECT run, state FROM alerts WHERE rule = 'memory_growth'")
    assert found == [{"run": "leaky", "state": "resolved"}]
    assert shown_comparison in output(compare)
    assert shown_rows == output(sql)

    for command in clean_up.splitlines():
        output(command)
    assert server.rows("FROM runs") == []
