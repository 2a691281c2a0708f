"""Exports with their card, and pushes through the real Hub client to a stand-in on this machine."""

import base64
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, constants
from transformers import AutoTokenizer

from surefit.using import publishing

from running import Heard, command, invoked, metrics, train, write_rows


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_the_cards_code_runs_and_it_holds_no_path_or_row(taught, tmp_path, monkeypatch, capsys, flags):
    assert invoked("export", taught, tmp_path / "out", *flags).returncode == 0
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.library_name == ("transformers" if flags else "peft")
    assert "`train.jsonl` for 70 steps" in card.text and "| `loss` |" in card.text
    assert str(taught.parent.parent) not in card.content and "Greet" not in card.content
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1].replace("Hello", "Größe?"), {})
    assert capsys.readouterr().out.endswith("### Response:\ngroß</s>\n")


def test_the_card_has_only_scores_on_rows_that_were_held_out(taught, tmp_path):
    run = shutil.copytree(taught, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    said = []
    for name, more in {"own": [], "other": ["--data", taught.parent / "train.jsonl"]}.items():
        said.append(invoked("eval", run, "--max-new-tokens=2", *more).stderr)
        invoked("export", run, tmp_path / name)
    own, other = ((tmp_path / name / "README.md").read_text() for name in ("own", "other"))
    assert "exact match" in own and "On 4 examples" in own
    assert "exact match" not in other and f"{metrics(run, 'eval_loss')[-1]:.4g} |" in other
    assert ["knows by heart" in each for each in said] == [False, True]


def test_a_run_that_has_trained_on_is_not_taken_for_its_earlier_model(config, tmp_path):
    run = train(config).output
    with pytest.raises(KeyboardInterrupt):
        train(config, "train.steps=9", heard=Heard(terminate_at=5))
    refused = invoked("export", run, tmp_path / "out")
    assert (refused.returncode, "has trained on since" in refused.stderr) == (2, True)
    assert invoked("export", run / "model", tmp_path / "out").returncode == 0


def test_a_merged_model_stops_where_its_template_does(config, tmp_path):
    rows = write_rows(tmp_path / "`<img src=x>`.jsonl", [{"prompt": "a", "completion": "b"}])
    config["data"] = {"train": rows, "chat_template": "chatml"}
    out = tmp_path / "out"
    assert invoked("export", train(config, "adapter={}").output, out, "--merge").returncode == 0
    stops = AutoTokenizer.from_pretrained(out).convert_tokens_to_ids(["<|im_end|>", "</s>"])
    named = [json.loads((out / name).read_text())["eos_token_id"] for name in ("generation_config.json", "config.json")]
    assert named == [stops, stops[0]]
    assert "`` `<img src=x>`.jsonl ``" in (out / "README.md").read_text()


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


def test_a_push_is_private_and_is_the_export(taught, hub, tmp_path):
    result = command("push", taught, "cafe/orders", "--merge", env=hub.environment)
    assert (result.returncode, result.stdout.strip().endswith("/cafe/orders"), hub.private) == (0, True, True), (
        result.stderr
    )
    invoked("export", taught, tmp_path / "out", "--merge")
    assert hub.files == {file.name: file.read_bytes() for file in Path(tmp_path, "out").iterdir()} | {
        "LICENSE": b"mine"
    }


@pytest.fixture
def pushed(hub, monkeypatch):
    """From this process."""
    client = HfApi(hub.environment["HF_ENDPOINT"], hub.environment["HF_TOKEN"])
    monkeypatch.setattr(publishing, "HfApi", lambda: client)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return lambda name, *flags: invoked("push", name, "cafe/orders", *flags)


def test_a_gguf_file_is_pushed_and_a_refused_export_makes_no_repository(config, hub, pushed, tmp_path):
    refused = pushed(train(config, "adapter.type=prompt").output, "--merge")
    assert ("cannot-merge" in refused.stderr, hub.private) == (True, None), refused.stderr
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    assert (pushed(tmp_path / "a.gguf", "--public").returncode, hub.private, hub.files["a.gguf"]) == (0, False, b"GGUF")


def test_nothing_goes_to_a_public_repository_unasked(taught, hub, pushed):
    hub.private = False
    result = pushed(taught, "--merge")
    assert (result.returncode, "add --public" in result.stderr, len(hub.files)) == (2, True, 2), result.stderr
    assert "others do not have" in pushed(taught).stderr
