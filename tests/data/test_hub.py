"""Hub ids, through the real `datasets` client and a small stand-in for the Hub on this machine."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
import yaml

import tiny
from running import command

COMMIT, EARLIER = "a" * 40, "b" * 40
FILES = {"train.jsonl": b'{"text": "one"}\n{"text": "two"}\n', "test.jsonl": b'{"text": "three"}\n'}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        commit = EARLIER if EARLIER in path else COMMIT
        files = FILES | ({"train.jsonl": b'{"text": "old"}\n'} if commit == EARLIER else {})
        listing = [{"type": "file", "path": name, "size": len(body), "oid": name} for name, body in files.items()]
        body = None
        if "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif path.endswith(("/tree/main", f"/tree/{commit}")):
            body = json.dumps(listing).encode()
        elif "/paths-info/" in path:
            body = json.dumps([entry for entry in listing if entry["path"] in asked]).encode()
        elif path.startswith("/api/datasets/cafe/orders") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "cafe/orders", "sha": commit, "siblings": siblings}).encode()
        status = 404 if body is None else 200
        if body and (span := self.headers.get("Range")):
            first, last = span.removeprefix("bytes=").split("-")
            status, body = 206, body[int(first) : int(last or len(body)) + 1]
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(path.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET


@pytest.fixture
def environment(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        server.shutdown()


@pytest.fixture
def read(config, tmp_path, environment):
    def texts(data, **variables):
        (tmp_path / "run.yml").write_text(yaml.safe_dump(config | {"data": data}))
        result = command("data", tmp_path / "run.yml", "--json", env=environment | variables)
        lines = result.stdout.splitlines()
        return [tiny.tokenizer().decode(json.loads(line)["input_ids"]) for line in lines], result.stderr

    return texts


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_hub_id(read, stream):
    texts, said = read({"train": "cafe/orders", "eval": "cafe/orders", "stream": stream})
    assert texts == ["<s>one</s>", "<s>two</s>"], said
    assert "eval: cafe/orders (test), text format, 1 rows" in said


@pytest.mark.slow
def test_a_revision_holds_offline_too(read):
    both = [{"path": "cafe/orders", "revision": revision} for revision in (EARLIER, COMMIT)]
    expected = ["<s>old</s>", "<s>one</s>", "<s>two</s>"]
    assert read({"train": both})[0] == read({"train": both}, HF_HUB_OFFLINE="1")[0] == expected
    _, said = read({"train": both[0] | {"revision": "v2"}}, HF_HUB_OFFLINE="1")
    assert "revision v2 of cafe/orders is not known to be cached" in said
