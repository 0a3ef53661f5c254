"""What all pages share, in Chromium: a real `serve` behind nginx, with TLS and a path prefix."""

import os
import re
import signal
import ssl
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

import stepwatch
from stepwatch.http.sessions import COOKIE
from tests.support.browser import open_page
from tests.support.nginx import proxying
from tests.support.programs import free_port
from tests.support.site import Site

ADMIN, READ, PUBLISH = (f"{role}-0123456789abcdef" for role in ("admin", "read", "publish"))
UP_TO_DATE = "Ingest is up to date"
REFUSALS = [f"status of {status}" for status in (400, 403, 404, 502, 503)]

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("frame"), free_port()
    url = f"https://127.0.0.1:{port}/stepwatch"
    env = {
        "STEPWATCH_PUBLIC_URL": url,
        "STEPWATCH_ADMIN_TOKEN": ADMIN,
        "STEPWATCH_READ_TOKEN": READ,
        "STEPWATCH_PUBLISH_TOKEN": PUBLISH,
    }
    with closing(Site(folder)) as site:
        server = site.start(env=env)
        with (
            proxying(folder, port, server.url) as certificate,
            open_page(REFUSALS, ignore_https_errors=True) as page,
        ):
            yield SimpleNamespace(
                url=url, site=site, env=env, server=server, page=page, certificate=certificate
            )


@pytest.fixture
def page(front):
    """Logged out. No request may leave the prefix, and no style or script may be missing."""
    page, strays = front.page, []

    def note(response):
        is_missing = response.status == 404 and response.request.resource_type != "document"
        is_outside = not response.url.startswith((front.url, "blob:", "data:"))
        if is_missing or is_outside:
            strays.append(response.url)

    page.goto("about:blank")
    page.context.clear_cookies()
    page.on("response", note)
    yield page
    page.remove_listener("response", note)
    assert not strays


def log_in(page, token=ADMIN):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.get_by_role("button", name="Log in").click()


def visit(front, path, token=ADMIN):
    front.page.goto(front.url + path)
    log_in(front.page, token)


def press(page, button):
    with page.expect_navigation():
        page.get_by_role("button", name=button, exact=True).click()


@pytest.mark.long
def test_walk_behind_a_proxy_from_the_welcome_page_to_logging_out(front, page, monkeypatch):
    page.goto(front.url)
    assert page.url == f"{front.url}/login?next=%2F"
    log_in(page)
    [cookie] = page.context.cookies()
    assert (cookie["path"], cookie["secure"], cookie["httpOnly"]) == ("/stepwatch", True, True)

    address = re.search(r'url="(.*?)"', page.locator("main").inner_text())[1]
    assert address == front.url
    monkeypatch.setenv("SSL_CERT_FILE", front.certificate)
    with stepwatch.init("proxied", url=address, token=PUBLISH) as run:
        for _ in range(5):
            with run.step():
                pass
    page.get_by_role("link", name=re.compile("proxied")).first.click()
    page.wait_for_selector(".chart .scatterlayer .trace", state="attached")

    for name in ("Hosts", "Alerts", "Compare", "SQL", "Fleet"):
        page.get_by_label("Pages").get_by_role("link", name=name).click()
        expect(page.get_by_label("Pages").locator("[aria-current]")).to_have_text(name)
    page.goto(f"{front.url}/silence?job=proxied")
    press(page, "Silence")
    assert page.url.startswith(f"{front.url}/alerts")
    silences = stepwatch.query("SELECT job FROM silences", url=front.server.url, token=READ)
    assert silences.to_pylist() == [{"job": "proxied"}]

    press(page, "Log out")
    assert (page.url, page.context.cookies()) == (f"{front.url}/login", [])


def test_longest_link_passes_the_proxy_and_the_login(front, page):
    sql = f"SELECT length('{'é' * 570}') AS size"
    visit(front, "/sql")
    page.locator("textarea").fill(sql)
    press(page, "Run")
    assert "?q=" in page.url
    page.context.clear_cookies()
    page.reload()
    log_in(page)
    expect(page.get_by_role("cell")).to_have_text("570")


@pytest.mark.parametrize(("size", "button"), [(3, "Run"), (200_000, "Run"), (3, "Download CSV")])
def test_query_comes_back_after_the_session_has_ended(front, page, size, button):
    sql = f"SELECT\n  length('\"<\n{'x' * (size - 3)}') AS size"
    visit(front, "/sql")
    page.locator("textarea").fill(sql)
    page.context.clear_cookies()
    press(page, button)
    log_in(page, "mistyped")
    log_in(page, READ)
    assert page.locator("textarea").input_value() == sql
    expect(page.get_by_role("cell")).to_have_text(str(size))


def test_ended_session_is_noticed_and_what_was_typed_stays(front, page):
    visit(front, "/sql")
    page.locator("textarea").fill("SELECT 'half")
    page.context.clear_cookies()
    expect(page.locator("#offline")).to_contain_text("Your session has ended")
    assert page.locator("textarea").input_value() == "SELECT 'half"


def test_syntax_error_has_its_position_and_an_empty_editor_asks_for_a_query(front, page):
    visit(front, "/sql")
    press(page, "Run")
    expect(page.locator("#error")).to_contain_text("write a query")
    page.locator("textarea").fill("SELECT 'é',\n  '😀' frm steps")
    press(page, "Run")
    expect(page.locator("#error")).to_contain_text('near "steps" (line 2, column 11)')
    assert page.evaluate("q.value.slice(q.selectionStart)") == "steps"


@pytest.mark.parametrize(("path", "token"), [("/alrets", ADMIN), ("/runs/a/b", READ)])
def test_mistyped_address_gives_a_page_whose_links_work(front, page, path, token):
    visit(front, "/sql", token)
    assert page.goto(front.url + path).status == 404
    expect(page.locator("main")).to_contain_text(f"There is no page at {path}")
    page.get_by_role("link", name="SQL").click()
    page.wait_for_url(f"{front.url}/sql")
    page.goto(f"{front.url}/sql/?q=SELECT+42")
    expect(page.get_by_role("cell")).to_have_text("42")


def test_programs_get_json_where_people_get_a_page(front):
    tls = ssl.create_default_context(cafile=front.certificate)
    headers = {"Authorization": f"Bearer {ADMIN}", "Accept": "text/html"}
    with httpx.Client(base_url=front.url, verify=tls, headers=headers, trust_env=False) as client:
        for answer in (client.get("/v1/qeury"), client.post("/extra/v1/envelopes")):
            assert (answer.status_code, answer.json()) == (404, {"detail": "Not Found"})
        refused = client.get("/alrets", headers={"Sec-Fetch-Site": "cross-site"})
        assert (refused.status_code, "<h1>Cannot show this" in refused.text) == (403, True)


def test_stranger_learns_nothing_of_ingest_from_the_frame(front):
    for path in ("/ingest", "/alrets", "/static/a/b"):
        url, cookies = front.server.url + path, {COOKIE: "none"}
        answer = httpx.get(url, cookies=cookies, follow_redirects=True, trust_env=False)
        assert "Ingest is" not in answer.text


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def find_consumer(front):
    """The process that has the store's file open."""
    [consumer] = [
        child
        for child in psutil.Process(front.server.process.pid).children()
        if any(file.path.endswith(".duckdb") for file in child.open_files())
    ]
    return consumer.pid


def expect_silence(page):
    expect(page.locator("#offline")).to_contain_text("The server has not answered since")
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator("#ingest")).to_have_text("No answer from the server")


def expect_recovery(page):
    expect(page.locator("#ingest")).to_have_text(UP_TO_DATE)
    expect(page.locator("#offline")).to_be_hidden()


@pytest.mark.parametrize(("path", "is_consumer"), [("/sql", False), ("/", True)])
def test_paused_server_is_noticed_and_the_page_recovers(front, page, path, is_consumer):
    visit(front, path)
    expect_recovery(page)
    with paused(find_consumer(front) if is_consumer else front.server.process.pid):
        expect_silence(page)
    expect_recovery(page)


def test_stopped_server_is_noticed_and_the_page_recovers(front, page):
    visit(front, "/compare")
    front.server.stop()
    expect_silence(page)
    front.server = front.site.start(port=front.server.port, env=front.env)
    expect_recovery(page)


def test_page_whose_refresh_fails_says_so_although_the_server_answers(front, page):
    visit(front, "/")
    page.route(f"{front.url}/", lambda route: route.fulfill(status=503), times=1)
    expect(page.locator("#offline")).to_contain_text("This page could not be refreshed")
    expect(page.locator("#ingest")).to_have_text(UP_TO_DATE)
    expect_recovery(page)
