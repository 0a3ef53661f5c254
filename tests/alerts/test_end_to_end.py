import json
import subprocess
import time
from datetime import datetime

import pytest

from tests.support.programs import wait_until
from tests.support.receivers import Webhook

LEAKY_JOB = """
    import atexit, resource, time, psutil, stepwatch

    run, kept = stepwatch.init("<b>leaky</b>", diagnose=False), []
    atexit.register(lambda: print(time.time(), flush=True))
    time.sleep(1)
    limit = psutil.Process().memory_info().vms + (500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    start = time.monotonic()
    while True:
        with run.step():
            with run.operation("forward"):
                batch = bytes([len(kept) % 255 + 1]) * (256 << 10)
                del batch
            with run.operation("remember"):
                kept.append(b"x" * (256 << 10))
        time.sleep(max(start + len(kept) * 0.01 - time.monotonic(), 0))"""


def test_webhook_warns_before_a_real_leak_reaches_its_limit(site, tmp_path):
    with Webhook() as webhook:
        (tmp_path / "stepwatch.toml").write_text(
            "alert_seconds = 0.5\n"
            "alerts.group_seconds = 0.5\n"
            f"alerts.notify = [{{ type = 'webhook', url = '{webhook.url}' }}]"
        )
        server = site.start()
        job = site.job(LEAKY_JOB, env={"STEPWATCH_URL": server.url}, stdout=subprocess.PIPE)
        message = wait_until(lambda: webhook.messages)[0]
        warned_at = time.time()
        died_at = float(job.communicate()[0])
        [death] = wait_until(lambda: [m for m in webhook.messages if m["rule"] == "worker_died"])
        growth = [m["kind"] for m in webhook.messages if m["rule"] == "memory_growth"]
        assert growth in (["firing"], ["firing", "resolved"])

    assert (message["job"], message["rule"]) == ("<b>leaky</b>", "memory_growth")
    [alert] = message["alerts"]
    predicted = datetime.fromisoformat(alert["limit_at"]).timestamp()
    print(f"warned {died_at - warned_at:.1f} s ahead; off by {predicted - died_at:.2f} s")
    assert datetime.fromisoformat(alert["onset_at"]).timestamp() < warned_at < died_at
    assert predicted - warned_at == pytest.approx(died_at - warned_at, rel=0.2)
    assert "The operation remember keeps 25" in alert["cause"]
    assert alert["cause"].endswith(".py:15.")
    assert "MemoryError. Running out of memory is certain" in death["alerts"][0]["summary"]
    assert "was growing by 25" in death["alerts"][0]["summary"]


@pytest.mark.parametrize("served", [pytest.param(False, marks=pytest.mark.long), True])
def test_old_import_pages_nobody_and_can_be_backtested_and_silenced(site, tmp_path, served):
    rows = (f"{n},2020-01-01T00:{n // 60:02}:{n % 60:02}Z,{(1000 + n) << 20}" for n in range(900))
    (tmp_path / "old.csv").write_text("\n".join(["step,started_at,peak_bytes", *rows]))

    def listing(*arguments):
        return json.loads(site.run(*arguments, "--format", "json").stdout)

    with Webhook() as webhook:
        (tmp_path / "stepwatch.toml").write_text(
            "alerts.group_seconds = 0\n"
            f"alerts.notify = [{{ type = 'webhook', url = '{webhook.url}' }}]"
        )
        server = served and site.start()
        site.run("import", "old.csv", "--job", "j[3]")
        [alert] = listing("alerts")
        assert (alert["rule"], alert["state"], alert["run"]) == ("memory_growth", "firing", "old")
        assert listing("backtest", "--job", "j[3]", "--rule", "memory_growth") == [alert]
        assert "no rule named x" in site.run("backtest", "--rule", "x", status=1).stderr

        [silence] = listing("silence", "--job", "j[3]", "--for", "1h30m")
        assert listing("silence") == [silence]
        assert "firing (silenced)" in site.run("alerts").stdout
        site.run("silence", "--end", silence["id"])
        assert listing("silence") == []
        site.run("silence", "--job", "j", "--for", "soon", status=2)

        if server:
            server.stop()
        site.run("consumer", "--drain")
        assert site.sql("FROM notifications") == webhook.messages == []
