"""A stand-in for the Hub on this machine."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, constants

from surefit.commands import push

from running import invoked


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address, status = f"http://127.0.0.1:{hub.server_port}/cafe/orders", 200
        if self.headers.get("Authorization") != "Bearer hf_test":
            status, reply = 401, {"error": "Invalid credentials"}
        elif self.path.endswith("/repos/create"):
            asked = json.loads(body)
            status, reply = 200 if hub.private is None else 409, {"url": address}
            if hub.private is None:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            reply = {"commitUrl": f"{address}/commit/{'a' * 40}", "commitOid": "a" * 40}
        elif "/tree/" in self.path:
            reply = [{"type": "file", "path": name, "size": 1, "oid": name} for name in hub.files]
        else:
            status = 404 if hub.private is None and "whoami" not in self.path else 200
            reply = {"id": "cafe/orders", "private": hub.private}
        self.send_response(status)
        self.send_header("X-Error-Code", "RepoNotFound" * (status == 404))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.private, server.files = None, {"adapter_config.json": b"{}", "LICENSE": b"mine"}
        server.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "hf_test",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        yield server
        server.shutdown()


@pytest.fixture
def pushed(hub, monkeypatch):
    """From this process."""
    client = HfApi(hub.environment["HF_ENDPOINT"], hub.environment["HF_TOKEN"])
    monkeypatch.setattr(push, "HfApi", lambda: client)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return lambda name, *flags: invoked("push", name, "cafe/orders", *flags)
