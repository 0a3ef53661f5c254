"""Receivers of notifications, on loopback."""

import email
import email.policy
import json
import socketserver
import subprocess
import threading
from http.server import BaseHTTPRequestHandler

import httpx

from tests.support.programs import free_port, need, request, wait_until


class LoopbackServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.messages = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.answering.wait(60)
        status = self.server.status
        if status == 200:
            self.server.messages.append(body)
        self.send_response(status)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


class Webhook(LoopbackServer):
    """`messages` has the JSON bodies that it accepted, and `requests` all that it got.

    Set `status` to make it fail, and clear `answering` to make it hang.
    """

    def __init__(self):
        super().__init__(_Post)
        self.url = f"http://{self.address}/hook"
        self.requests = []
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()

    def __exit__(self, *_):
        self.answering.set()
        super().__exit__()


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 sink\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"QUIT"):
                self.wfile.write(b"221 bye\r\n")
                return
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b""
                while (line := self.rfile.readline()) not in (b".\r\n", b""):
                    data += line.removeprefix(b".")
                mail = email.message_from_bytes(data, policy=email.policy.default)
                self.server.messages.append(mail)
            self.wfile.write(b"250 ok\r\n")


class Mailbox(LoopbackServer):
    def __init__(self):
        super().__init__(_Smtp)
        self.url = f"mailto://{self.address}?from=stepwatch@example.com&to=team@example.com"


class Alertmanager:
    def __init__(self, folder):
        folder.mkdir()
        config = folder / "config.yml"
        config.write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self._command = [
            need("prometheus-alertmanager"),
            f"--config.file={config}",
            f"--storage.path={folder}",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]

    def __enter__(self):
        self._process = subprocess.Popen(self._command)
        try:
            wait_until(self._ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _ready(self):
        try:
            return request("GET", f"{self.url}/-/ready").is_success
        except httpx.TransportError:
            return False

    def active(self):
        return request("GET", f"{self.url}/api/v2/alerts").json()
