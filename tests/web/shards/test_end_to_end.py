"""Real consumers on a real broker, seen in Chromium through nginx and a balancer."""

from itertools import cycle

from playwright.sync_api import expect

from stepwatch.http.app import listen, local_url, serving
from stepwatch.http.proxy import Proxy
from stepwatch.wire.envelope import Origin, Sealer
from tests.support.browser import open_page
from tests.support.empty_store import ensure_store
from tests.support.nginx import proxying
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import free_port, wait_until
from tests.support.shards import find_job


def test_login_run_page_and_silence_work_when_each_request_goes_to_another_shard(kafka_site):
    site, ports, front_port = kafka_site, [free_port(), free_port()], free_port()
    front = f"https://127.0.0.1:{front_port}/stepwatch"
    site.env |= {
        "STEPWATCH_SHARDS": "2",
        "STEPWATCH_SHARD_URLS": ",".join(f"http://127.0.0.1:{port}" for port in ports),
        "STEPWATCH_PUBLIC_URL": front,
        "STEPWATCH_ADMIN_TOKEN": "admin-secret",
    }
    shards = []
    for shard, port in enumerate(ports):
        data = ensure_store(site.folder / f"shard-{shard}")
        env = {"STEPWATCH_SHARD": str(shard), "STEPWATCH_DATA": str(data)}
        shards.append(site.start("consumer", port=port, wait=False, env=env))
    wait_until(lambda: all(shard.is_ready() for shard in shards))
    jobs, publisher = [find_job(of_2=0), find_job(of_2=1)], site.transport.publisher()
    for job in jobs:
        steps = [make_step(n, n, 1 << 20, duration_nanos=10**8) for n in range(20)]
        publisher.publish([seal_steps(Sealer(), steps, Origin(job, "r", "0"))])
    publisher.close()
    turns = [Proxy(("127.0.0.1", port), "a shard") for port in ports]
    numbers = cycle(range(2))

    async def balance(scope, receive, send):
        await turns[next(numbers) % len(turns)](scope, receive, send)

    with (
        listen("127.0.0.1:0") as listener,
        serving(balance, listener),
        proxying(site.folder, front_port, local_url(listener)),
        open_page(["503"], ignore_https_errors=True) as page,
    ):
        # As from a notification.
        page.goto(f"{front}/run?job={jobs[1]}&run=r")
        page.get_by_label("Token").fill("admin-secret")
        page.get_by_role("button", name="Log in").click()
        expect(page.locator(".chart .main-svg").first).to_be_visible(timeout=60_000)
        page.goto(f"{front}/silence?job={jobs[1]}")
        page.get_by_role("button", name="Silence").click()
        expect(page.locator("#silences")).to_contain_text(jobs[1])
        for shard in shards:
            asked = {"headers": {"Authorization": "Bearer admin-secret"}}
            rows = shard.post("/v1/query", json={"sql": "SELECT job FROM silences"}, **asked)
            assert rows.json()["rows"] == [[jobs[1]]]

        page.goto(f"{front}/")
        expect(page.locator(".fleet .name")).to_have_count(2, timeout=60_000)
        turns.pop()
        shards[1].process.kill()
        expect(page.locator("#shards")).to_contain_text("Shard 1 at", timeout=60_000)
        expect(page.locator("#ingest")).to_contain_text("Shard 1 is unavailable", timeout=60_000)
