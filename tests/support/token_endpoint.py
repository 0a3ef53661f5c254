"""An OAuth token endpoint on loopback. Its tokens are the unsigned ones that Kafka can check."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus

CLIENT_ID, CLIENT_SECRET = "watcher", "s3cret:with+odd/characters"


def make_token(seconds, subject=CLIENT_ID):
    now = time.time()
    parts = ({"alg": "none"}, {"sub": subject, "iat": now - 100, "exp": now + seconds})
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
    return "".join(part.decode().rstrip("=") + "." for part in encoded)


class TokenEndpoint(ThreadingHTTPServer):
    """`answer`, a status and a body, replaces what it would say."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/token"
        self.seconds, self.answer = 600, None
        self.forms, self.issued = [], []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def settings(self):
        return {
            "kafka_mechanism": "oauthbearer",
            "kafka_oauth_url": self.url,
            "kafka_oauth_client_id": CLIENT_ID,
            "kafka_oauth_client_secret": CLIENT_SECRET,
        }

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.forms.append(dict(parse_qsl(form)))
        status, body = self.server.answer or self._grant()
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def _grant(self):
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        if list(map(unquote_plus, login.split(":"))) != [CLIENT_ID, CLIENT_SECRET]:
            return 401, {"error": "invalid_client", "error_description": f"{login} is wrong"}
        self.server.issued.append(token := make_token(self.server.seconds))
        return 200, {"access_token": token, "expires_in": self.server.seconds}

    def log_message(self, *_):
        pass
