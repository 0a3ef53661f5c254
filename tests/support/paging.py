"""Paging and chat services on loopback, which enforce their documented limits."""

import html
import json
import re
import socket
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from apprise import Apprise
from apprise.plugins import jira, opsgenie, pagerduty

from tests.support.receivers import LoopbackServer

URLS = {
    "pagerduty": "pagerduty://SECRET@SECRET",
    "opsgenie": "opsgenie://SECRET/@ann/@bob",
    "jira": "jira://SECRET/@ann/@bob",
    "splunk": "splunk://route@SECRET",
    "discord": f"discord://{'1' * 24}/{'t' * 64}",
    "slack": "slack://T1/B2/C3",
    "telegram": "tgram://123456789:abcdefg_hijklmnop/100",
    "twilio": f"twilio://AC{'a' * 32}:{'b' * 32}@15550000001/15550000002",
}


class RefusedError(Exception):
    pass


def _within(text, most):
    if not 0 < len(text.encode("utf-16-le")) // 2 <= most:
        raise RefusedError(f"{len(text)} characters, where {most} are allowed")
    return text


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body = json.loads(data) if data.startswith("{") else dict(parse_qsl(data))
        url = urlsplit(self.path)
        _, name, *self.parts = url.path.split("/")
        self.query = dict(parse_qsl(url.query))
        try:
            if self.server.down:
                raise RefusedError("down")
            status, reply = getattr(self.server, name)(self, body)
        except RefusedError as error:
            self.server.refused.append(str(error))
            status, reply = 400, "{}"
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *_):
        pass


class Services(LoopbackServer):
    """`messages` has the texts that were accepted, and `incidents` all that were ever opened.

    Apprise's real plugins are pointed here, and no other host can be looked up or connected to.
    """

    def __init__(self, monkeypatch):
        super().__init__(_Request)
        self.incidents, self.refused, self.down = [], [], False
        self._confine(monkeypatch)
        base = f"http://{self.address}"
        monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", f"{base}/pagerduty")
        monkeypatch.setitem(opsgenie.OPSGENIE_API_LOOKUP, "us", f"{base}/opsgenie")
        monkeypatch.setitem(jira.JIRA_API_LOOKUP, "us", f"{base}/opsgenie")
        plugins = {name: type(Apprise.instantiate(url)) for name, url in URLS.items()}
        for name, plugin in plugins.items():
            monkeypatch.setattr(plugin, "request_rate_per_sec", 0)
            attribute = {"slack": "webhook_url", "twilio": "notify_sms_url"}.get(name, "notify_url")
            monkeypatch.setattr(plugin, attribute, f"{base}/{name}/", raising=False)

    def _confine(self, monkeypatch):
        look_up = socket.getaddrinfo

        def only_loopback(host, *args, **kwargs):
            if host != "127.0.0.1":
                self.refused.append(f"a request for {host}")
                raise OSError("only loopback may be reached")
            return look_up(host, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setenv("no_proxy", "*")

    def open_incidents(self):
        return [incident for incident in self.incidents if incident["open"]]

    def _find(self, key):
        return next((i for i in self.open_incidents() if key and i["key"] == key), {})

    def _trigger(self, key, **fields):
        self.messages.append(fields["text"])
        if not (incident := self._find(key)):
            self.incidents.append(incident := {"key": key, "open": True})
        incident.update(fields)

    def pagerduty(self, _, body):
        key = _within(body["dedup_key"], 255) if "dedup_key" in body else None
        if body["event_action"] == "resolve":
            self._find(key)["open"] = False
        else:
            event = body["payload"]
            self._trigger(key, text=_within(event["summary"], 1024), level=event["severity"])
        return 202, "{}"

    def opsgenie(self, request, body):
        if request.headers["Authorization"] != "GenieKey SECRET":
            raise RefusedError("no key")
        for name, most in {"message": 130, "alias": 512, "description": 15000}.items():
            _within(body.get(name, "-"), most)
        if request.parts:
            # Requests are queued, so one for an alert that does not exist is accepted too.
            key, action = request.parts
            found = self._find(key) if request.query.get("identifierType") == "alias" else {}
            if (request.command, action) == ("POST", "close"):
                found["open"] = False
            elif (request.command, action) == ("PUT", "priority"):
                found["level"] = body["priority"]
        elif not self._find(body.get("alias")):
            text = f"{body['message']}\n{body['description']}"
            responders = [responder["username"] for responder in body["responders"]]
            self._trigger(body.get("alias"), text=text, level=body["priority"], to=responders)
        return 202, '{"requestId": "1"}'

    def splunk(self, _, body):
        if body["message_type"] == "RECOVERY":
            self._find(body["entity_id"])["open"] = False
        else:
            # These two lengths are the ones that Apprise declares.
            title, text = _within(body["entity_display_name"], 60), body["state_message"]
            text = f"{title}\n{_within(text, 400)}"
            self._trigger(body["entity_id"], text=text, level=body["message_type"])
        return 200, '{"result": "success"}'

    def discord(self, _, body):
        if "embeds" in body:
            [embed] = body["embeds"]
            text = f"{_within(embed['title'], 256)}\n{_within(embed['description'], 4096)}"
        else:
            text = _within(body["content"], 2000)
        self.messages.append(text)
        return 200, "{}"

    def slack(self, _, body):
        [attachment] = body["attachments"]
        limits = {"header": 150, "section": 3000}
        texts = [
            _within(block["text"]["text"], limits[block["type"]])
            for block in attachment.get("blocks", [])
            if block["type"] in limits
        ] or [attachment["title"], _within(attachment["text"], 40000)]
        self.messages.append(html.unescape("\n".join(texts)))
        return 200, "ok"

    def telegram(self, _, body):
        self.messages.append(_within(html.unescape(re.sub("<.*?>", "", body["text"])), 4096))
        return 200, '{"ok": true}'

    def twilio(self, _, body):
        self.messages.append(_within(body["Body"], 160))
        return 201, "{}"
