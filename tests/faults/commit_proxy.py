"""A proxy in front of the S3 server, which can hold a commit to a Delta table on its way."""

import http.client
import json
import queue
import re
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from tests.support.receivers import LoopbackServer

_COMMIT = re.compile(r"/lakes/(?P<folder>.+/(?P<table>\w+))/_delta_log/\d{20}\.json")


class Commit:
    """The PUT of a log entry. Its sender waits until `finish` or `drop`."""

    def __init__(self, match, body, forward):
        self.key, self.table, self.body = match[0].removeprefix("/lakes/"), match["table"], body
        added = [action["add"] for action in map(json.loads, body.splitlines()) if "add" in action]
        self.files = [f"{match['folder']}/{unquote(file['path'])}" for file in added]
        # A compaction adds files too, but no rows.
        shards = {int(file["partitionValues"]["shard"]) for file in added if file["dataChange"]}
        self.shard = shards.pop() if len(shards) == 1 else None
        self._forward, self._answer, self._ended = forward, None, threading.Event()

    def deliver(self):
        """Gives it to the server, and keeps the answer from the sender. Returns its status."""
        self._answer = self._answer or self._forward()
        return self._answer[0]

    def finish(self):
        if not self._ended.is_set():
            with suppress(OSError, http.client.HTTPException):
                self.deliver()
            self._ended.set()

    def drop(self):
        """The sender's connection closes with no answer."""
        self._answer = None
        self._ended.set()

    def await_answer(self):
        self._ended.wait()
        return self._answer


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        """A server that is down, like a sender that is killed, just ends the connection."""
        with suppress(OSError, http.client.HTTPException):
            super().handle()

    def _relay(self):
        assert "Transfer-Encoding" not in self.headers
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:
            raise ConnectionResetError

        def forward():
            with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                return answer.status, answer.getheaders(), answer.read()

        match = self.command == "PUT" and _COMMIT.fullmatch(self.path)
        answer = self.server.pass_on(Commit(match, body, forward)) if match else forward()
        if answer is None:
            raise ConnectionResetError
        status, headers, content = answer
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() == "transfer-encoding":
                self.send_header("Content-Length", str(len(content)))
            else:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


class CommitProxy(LoopbackServer):
    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(_Forward)
        self.upstream = endpoint.removeprefix("http://")
        self.endpoint = f"http://{self.address}"
        self._lock, self._hold = threading.Lock(), None

    @contextmanager
    def holding(self, table):
        """Yields a queue of the table's commits as they come. Leaving lets the rest go on."""
        arrivals, held = queue.SimpleQueue(), []
        self._hold = table, arrivals, held
        try:
            yield arrivals
        finally:
            with self._lock:
                self._hold = None
            for commit in held:
                commit.finish()

    def pass_on(self, commit):
        with self._lock:
            table, arrivals, held = self._hold or (None, None, None)
            if commit.table == table:
                held.append(commit)
                arrivals.put(commit)
        if commit.table != table:
            commit.finish()
        return commit.await_answer()
