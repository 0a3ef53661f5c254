"""Real nginx on loopback, with the server block that docs/security.md gives."""

import re
import socket
import subprocess
from contextlib import contextmanager

from tests.support.certificates import make_certificate
from tests.support.programs import ROOT, need, wait_until

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def proxying(folder, port, upstream):
    """Only the block's addresses and its certificate are changed."""
    [block] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)
    certificate, key = make_certificate(folder, "proxy")
    for documented, here in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "http://127.0.0.1:6063": upstream,
        "/etc/ssl/example.com.pem": certificate,
        "/etc/ssl/example.com.key": key,
    }.items():
        assert documented in block
        block = block.replace(documented, here)
    paths = "".join(f"{name}_temp_path {folder / name};\n" for name in _TEMPORARY)
    settings = folder / "nginx.conf"
    settings.write_text(
        f"daemon off;\nmaster_process off;\npid {folder / 'nginx.pid'};\nevents {{}}\n"
        f"http {{\naccess_log off;\n{paths}{block}}}\n"
    )
    command = [need("nginx"), "-p", folder, "-e", "stderr", "-c", settings]
    with subprocess.Popen(command) as nginx:

        def is_listening():
            assert nginx.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening)
            yield certificate
        finally:
            nginx.kill()
