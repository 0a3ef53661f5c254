"""Tokens, hosts and other sites, against one real server."""

import os
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
import pytest

import stepwatch
from stepwatch.client.delivery.relay import Relay
from stepwatch.client.options import read_options
from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import UsageError
from stepwatch.http.exposure import check_grpc, check_http
from stepwatch.http.roles import Role
from stepwatch.http.sessions import COOKIE, SESSION_SECONDS
from stepwatch.http.tokens import Tokens
from stepwatch.settings import load
from stepwatch.wire import rpc
from stepwatch.wire.v1.tfdbg_pb2 import Stamp
from tests.support.browser import open_page
from tests.support.programs import DATA
from tests.support.site import Site

PUBLISH, READ, ADMIN = "publish-0123456789", "read-0123456789", "admin-0123456789"
QUERY = {"sql": "SELECT 1"}
OPERATION = {"operation": "x", "start_time": 1.8e12, "end_time": 1.8e12 + 1}


@pytest.fixture(scope="module")
def other_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    (folder / "index.html").write_text('<link rel="icon" href="data:,"><a id="link">alert</a>')
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield pages.server_port
        pages.shutdown()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, other_site):
    with closing(Site(tmp_path_factory.mktemp("guarded"))) as site:
        server = site.start(
            env={
                "STEPWATCH_PUBLISH_TOKEN": PUBLISH,
                "STEPWATCH_READ_TOKEN": READ,
                "STEPWATCH_ADMIN_TOKEN": ADMIN + "\n",
                "STEPWATCH_GRPC_ALLOW": "127.0.0.2",
                "STEPWATCH_ALLOWED_HOSTS": "*.fleet.test",
                "STEPWATCH_CORS_ORIGINS": f"http://127.0.0.1:{other_site}",
            }
        )
        server.site = site
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as server.http:
            yield server
        assert "0123456789" not in server.log.read_text()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_login_and_other_sites_in_a_browser(guarded, other_site):
    with open_page() as page:

        def follow(path):
            page.goto(f"http://localhost:{other_site}/")
            page.evaluate("url => link.href = url", guarded.url + path)
            page.click("#link")
            page.wait_for_selector(".brand")

        follow("/alerts?job=a%26b")
        assert "Ingest" not in page.inner_text("body")
        page.fill("[name=token]", ADMIN)
        page.click("button.primary")
        page.wait_for_url(f"{guarded.url}/alerts?job=a%26b")
        [cookie] = page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
        assert cookie["expires"] > 0
        assert ADMIN not in cookie["value"]

        follow("/sql?q=select+6000%2B63+as+port")
        assert "6063" not in page.inner_text("main")
        page.click("form.card button.primary")
        page.wait_for_selector("td:has-text('6063')")

        # Another port is the same site to a cookie, so only the origin check stops this form.
        page.goto(f"http://127.0.0.1:{other_site}/")
        post = """([url, headers, body]) => fetch(url, {method: "POST", headers, body})
            .then(answer => answer.status)"""
        line = httpx.Request("POST", "http://x", json=OPERATION).content.decode()
        url = f"{guarded.url}/v1/operations?job=page"
        assert page.evaluate(post, [url, bearer(PUBLISH), line]) == 200
        page.evaluate(
            """url => document.body.innerHTML =
            `<form method=post action=${url} target=_blank><input name=job value=x><button>`""",
            f"{guarded.url}/silence",
        )
        with page.expect_popup() as opened:
            page.click("button")
        opened.value.wait_for_selector("text=another site's page may not")

        page.goto(guarded.url)
        page.click("text=Log out")
        page.wait_for_url("**/login")
        assert page.context.cookies() == []


def test_every_route_is_closed_to_strangers_and_most_to_publishers(guarded):
    paths = guarded.http.get("/openapi.json", headers=bearer(ADMIN)).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/v1/new")]

    def reached(headers):
        answers = {p: guarded.http.request(m, p, headers=headers) for m, p in routes}
        return {path for path, answer in answers.items() if answer.status_code not in (401, 403)}

    probes = {"/healthz", "/readyz"}
    assert reached({}) == reached(bearer(ADMIN[:-1])) == probes
    assert reached(bearer(PUBLISH)) == probes | {"/v1/envelopes", "/v1/operations", "/v1/wait"}
    reading = {"/metrics", "/v1/query", "/v1/query/stream", "/v1/status", "/v1/backtest"}
    assert reached(bearer(READ)) == probes | reading
    for page in ("/", "/sql.csv", "/trace", "/chart"):
        assert guarded.http.get(page).headers["Location"].startswith("./login?next=")


@pytest.mark.parametrize("wanted", ["//other.test", "https://other.test", "/\\other.test", "/a\n"])
def test_login_returns_to_local_pages_only(guarded, wanted):
    assert guarded.post("/login", data={"token": ADMIN, "next": wanted}).headers["Location"] == "./"


def test_publish_token_does_not_log_in(guarded):
    answer = guarded.post("/login", data={"token": PUBLISH})
    assert (answer.status_code, dict(answer.cookies)) == (403, {})
    assert PUBLISH not in answer.text


def test_session_expires_and_ends_with_its_token(guarded):
    sessions = Tokens(load(admin_token=ADMIN)).sessions
    session = sessions.start(Role.ADMIN, 1000)
    assert sessions.role_of(session, 999 + SESSION_SECONDS) is Role.ADMIN
    assert not Tokens(load(admin_token="new")).sessions.role_of(session, 1000)
    for cookie in (session, "99" + session, ADMIN, "."):
        assert guarded.http.get("/", headers={"Cookie": f"{COOKIE}={cookie}"}).status_code == 303


def log_in(server, token):
    cookie = server.post("/login", data={"token": token}).cookies[COOKIE]
    return {"Cookie": f"{COOKIE}={cookie}"}


def test_reader_sees_the_pages_and_changes_nothing(guarded):
    reader, form = log_in(guarded, READ), {"job": "*", "length": "2h"}
    for page in ("/", "/alerts", "/compare", "/sql?q=select+1", "/sql.csv?q=select+1"):
        assert guarded.http.get(page, headers=reader).status_code == 200
    for page in ("/silence", "/end-silence"):
        assert "login" in guarded.http.post(page, headers=reader, data=form).headers["Location"]
    asked = guarded.http.get("/silence?job=a", headers=reader, follow_redirects=True)
    assert "That page needs the admin token" in asked.text
    for route in ("/v1/delete", "/v1/backup", "/v1/silences"):
        assert guarded.http.post(route, headers=reader, json={}).status_code == 403
    assert stepwatch.query("FROM silences", url=guarded.url, token=READ).num_rows == 0
    env = {"STEPWATCH_URL": guarded.url, "STEPWATCH_READ_TOKEN": READ}
    for command in (["runs"], ["alerts"], ["export", guarded.site.folder / "exported"]):
        guarded.site.run(*command, env=env)


@pytest.mark.parametrize("token", [ADMIN, READ])
def test_cookie_that_was_copied_before_logging_out_is_refused(guarded, token):
    copied, other = log_in(guarded, token), log_in(guarded, token)
    assert guarded.http.get("/", headers=copied).status_code == 200
    guarded.http.post("/logout", headers=copied)
    assert guarded.http.get("/", headers=copied).status_code == 303
    assert guarded.http.get("/", headers=other).status_code == 200


def test_logout_outlasts_a_restart_and_is_forgotten_once_it_has_expired(tmp_path):
    def start_server():
        return Tokens(load(admin_token=ADMIN, data=tmp_path)).sessions

    early, late = (start_server().start(Role.ADMIN, at) for at in (0, SESSION_SECONDS))
    start_server().end(early, 1)
    assert not start_server().role_of(early, 2)
    start_server().end(late, SESSION_SECONDS + 1)
    assert len(list((tmp_path / "logouts").iterdir())) == 1


def test_unknown_name_reaches_probes_and_token_holders_only(guarded):
    def status(path, host, headers=()):
        return guarded.http.get(path, headers={"Host": host, **dict(headers)}).status_code

    for host in ("localhost:1", "[::1]:1", "10.1.2.3", "Dash.fleet.test:80"):
        assert status("/login", host) == 200
    assert status("/login", "localhost.other.test") == 403
    assert status("/readyz", "stepwatch.svc") == 200
    assert status("/metrics", "stepwatch.svc", bearer(ADMIN)) == 200


def test_server_without_tokens_refuses_other_sites(site):
    server = site.start()
    for headers in (
        {"Host": "rebound.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Referer": "http://other.test/"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ):
        assert server.post("/v1/query", json=QUERY, headers=headers).status_code == 403
        download = httpx.get(f"{server.url}/sql.csv?q=select 1", headers=headers, trust_env=False)
        assert download.status_code == 403
    assert server.post("/v1/query", json=QUERY, headers={"Origin": server.url}).status_code == 200


def test_refused_job_warns_once_and_its_steps_are_sent_later(guarded, tmp_path, caplog):
    with stepwatch.init("denied", url=guarded.url, token="wrong-0123456789") as run, run.step():
        pass
    assert caplog.text.count("the token is wrong") == 1
    files = [path.read_bytes() for path in (tmp_path / "spool").rglob("*.envelope")]
    assert files
    assert b"0123456789" not in b"".join([*files, caplog.text.encode()])
    env = {"STEPWATCH_TOKEN": PUBLISH, "STEPWATCH_SPOOL": os.environ["STEPWATCH_SPOOL"]}
    guarded.site.run("resend", "--url", guarded.url, env=env)
    guarded.site.run("import", DATA / "mlp_bfc-infer-step1.pb", "--job", "denied", env=env)
    assert guarded.post("/v1/wait", json={}, headers=bearer(PUBLISH)).json()["done"]
    count = "SELECT count(*) AS n FROM steps WHERE job = 'denied'"
    assert stepwatch.query(count, url=guarded.url, token=ADMIN).to_pylist() == [{"n": 2}]
    with pytest.raises(stepwatch.StepwatchError, match="needs the admin token"):
        stepwatch.query(count, url=guarded.url, token=PUBLISH, stream=True)


def test_command_beside_the_server_uses_its_admin_token(guarded, monkeypatch):
    monkeypatch.setenv("STEPWATCH_ADMIN_TOKEN", ADMIN)
    assert stepwatch.query("SELECT 1 AS n", data=guarded.site.data).to_pylist() == [{"n": 1}]


def test_tfdbg_port_takes_a_listed_address_or_a_token(guarded):
    with grpc.insecure_channel(guarded.grpc) as channel:
        for name in ("SendEvents", "SendTracebacks", "SendSourceFiles"):
            with pytest.raises(grpc.RpcError, match=r"127\.0\.0\.1 is not in grpc_allow"):
                list(channel.stream_stream(f"/{rpc.LISTENER}/{name}")(iter([b""])))
    for token, drops in ((None, [1]), (PUBLISH, [])):
        dropped = []
        stamp = Stamp(job="j", run="r", worker="0")
        relay = Relay(guarded.grpc, lambda _, s=stamp: s, partial(dropped.append, 1), token)
        with grpc.insecure_channel(relay.url.removeprefix("grpc://")) as channel:
            channel.unary_unary(f"/{rpc.LISTENER}/SendSourceFiles")(b"")
        assert dropped == drops


def test_watch_needs_the_admin_token(guarded):
    watch = partial(guarded.site.run, "watch", "--grpc", guarded.grpc)
    assert "needs the admin token" in watch(status=1, env={"STEPWATCH_TOKEN": PUBLISH}).stderr
    assert "No gated watches" in watch(env={"STEPWATCH_TOKEN": ADMIN}).stderr


def test_start_says_what_an_open_bind_needs():
    wide = partial(load, http="0.0.0.0:1", grpc="[::]:2")
    for check, settings, wanted in (
        (check_http, wide(), "STEPWATCH_PUBLISH_TOKEN and STEPWATCH_ADMIN_TOKEN"),
        (check_http, wide(publish_token="p"), "set STEPWATCH_ADMIN_TOKEN"),
        (check_http, load(publish_token="p"), "set STEPWATCH_ADMIN_TOKEN"),
        (check_http, wide(publish_token="p", admin_token="p"), "must differ"),
        (check_http, load(read_token="r"), "set STEPWATCH_ADMIN_TOKEN"),
        (check_http, load(read_token="a", admin_token="a"), "must differ"),
        (check_grpc, wide(publish_token="p", admin_token="a"), "STEPWATCH_GRPC_ALLOW"),
    ):
        with pytest.raises(UsageError, match=wanted):
            check(settings)
    check_http(wide(publish_token="p"), lone_gateway=True)
    check_grpc(wide(grpc_allow="10.0.0.0/8, fd00::/8"))
    for settings in (wide(allow_unauthenticated=True), load(http="localhost:1")):
        check_http(settings)
        check_grpc(settings)


def test_secrets_stay_out_of_reprs_and_errors(monkeypatch, caplog):
    secret = "hush" * 3
    monkeypatch.setenv("STEPWATCH_KAFKA_PASSWORD", secret)
    monkeypatch.setenv("STEPWATCH_KAFKA_SECURITY", "sasl_ssl")
    options = read_options(kafka="127.0.0.1:1", token=secret)
    kafka = KafkaOptions.of(options.destination.kafka_settings)
    assert (kafka.security, kafka.password) == ("SASL_SSL", secret)
    read_options(token=f"{secret}\n{secret}")
    shown = [repr(options), repr(load(token=secret, admin_token=secret)), caplog.text]
    for wrong in ({"token": f"a {secret}"}, {"alerts": {"notify": [{"url": secret}]}}):
        with pytest.raises(UsageError) as raised:
            load(**wrong)
        shown.append(str(raised.getrepr(style="native")))
    assert "token is ignored" in caplog.text
    assert secret not in "".join(shown)
