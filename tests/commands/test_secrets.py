"""Only the model is published, and no secret of a config is written, sent or shown."""

import base64
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from surefit.core.secrets import MASK, without_secrets

from running import command, invoked, refusal, snapshot, train

OPTIONS = {
    "api_key": "PLANTED-one",
    "client": {"accessToken": "PLANTED-two", "headers": {"X-Team": "PLANTED-three"}, "model": "large"},
    "servers": ["https://me:PLANTED-four@judge/v1", "https://judge/v1?key=PLANTED-five"],
    "DB_PASSWORD": "PLANTED-six",
    "judge": "sk-PLANTED-seven-0123456789",
}
REWARD = """
import os

def judge(completions, api_key, client, **_):
    assert api_key.startswith("PLANTED") and client["model"]
    if os.environ.get("JUDGE_IS_DOWN"):
        raise PermissionError(f"the key {api_key} was refused for {client}")
    return [sum(character in "aeiou" for character in text) / (1 + len(text)) for text in completions]
"""


class Mlflow(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.logins.add(self.headers.get("Authorization"))
        self.server.received += self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a"}}}).encode())

    do_GET = do_POST


@pytest.fixture
def mlflow():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mlflow) as server:
        server.logins, server.received = set(), b""
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def judged_run(on_prompts, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    on_prompts["objective"]["rewards"] = [{"function": f"{tmp_path / 'reward.py'}:judge", "options": OPTIONS}]
    on_prompts["train"]["steps"] = 2
    return on_prompts


def leaks(outputs):
    return [str(name) for name, content in outputs.items() if b"PLANTED" in content]


@pytest.mark.slow
@pytest.mark.drill("O2")
def test_a_planted_secret_appears_in_no_output(judged_run, mlflow, hub, pushed, tmp_path, monkeypatch):
    run, file = Path(judged_run["output"]), tmp_path / "run.yml"
    file.write_text(yaml.safe_dump(judged_run | {"track": {"tensorboard": True, "wandb": {"mode": "offline"}}}))
    uri = f"track.mlflow.uri=http://me:PLANTED-eight@127.0.0.1:{mlflow.server_port}"
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "NO_PROXY": "127.0.0.1"}
    quiet |= dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path / "out" / "wandb"))
    results = [command("train", file, uri, env=os.environ | quiet)]
    assert mlflow.logins == {"Basic " + base64.b64encode(b"me:PLANTED-eight").decode()}, results[0].stderr
    assert b"api_key" in mlflow.received and b"api_key" in next(run.glob("wandb/offline-*/*.wandb")).read_bytes()
    results += [invoked("eval", run, "--limit=1"), invoked("report", run), pushed(run)]
    results += [invoked("export", run, tmp_path / "out" / "model"), invoked("data", file, uri)]
    monkeypatch.setenv("JUDGE_IS_DOWN", "1")
    failing = "track={}", f"output={tmp_path / 'out' / 'failed'}"
    results += [invoked("report", run, "-o", tmp_path / "out" / "page.html"), command("train", file, *failing)]
    assert "was refused" in results[-1].stderr
    assert [result.returncode for result in results[:-1]] == [0] * 7
    shown = {number: (each.stdout + each.stderr).encode() for number, each in enumerate(results)}
    assert leaks(snapshot(run) | snapshot(tmp_path / "out") | hub.files | shown | {"mlflow": mlflow.received}) == []


@pytest.mark.parametrize(
    "override",
    [
        "track.mlflow.url=http://me:PLANTED/a@b@host",
        "track.mlflow=http://me:PLANTED-b@host",
        "track.wandb.api_key=PLANTED-c",
        "track.wandb={api_key: PLANTED-d}",
        "data.train=https://me:PLANTED-e@host/rows.jsonl",
        "objective.rewards.3.options.token=PLANTED-f",
        "objective.rewards=[{function: a, options: {token: PLANTED-g" + "x" * 80 + "}}]",
    ],
)
def test_a_refusal_does_not_quote_a_secret(judged_run, tmp_path, override):
    (tmp_path / "run.yml").write_text(yaml.safe_dump(judged_run))
    result = invoked("check", tmp_path / "run.yml", override)
    assert (result.returncode, leaks(snapshot(judged_run["output"]) | {"shown": result.stderr.encode()})) == (2, [])


@pytest.mark.slow
def test_a_run_resumes_with_a_new_secret_and_its_config_asks_for_it(judged_run):
    key = "objective.rewards.0.options"
    judged_run["objective"]["rewards"][0]["options"] = {"api_key": "PLANTED-old", "client": {"model": "large"}}
    run = train(judged_run).output
    assert f"add {key}.api_key=VALUE" in refusal("bad-config", train, run / "config.yaml", "train.steps=3")
    assert train(run / "config.yaml", "train.steps=3", f"{key}.api_key=PLANTED-new").step == 3
    said = refusal("run-changed", train, judged_run, f"{key}.client.model=small")
    assert "small" in said and "PLANTED" not in said


@pytest.mark.slow
def test_the_secrets_that_the_first_release_stored_stay_out_of_the_report_and_go_on_resuming(judged_run):
    judged_run["objective"]["rewards"][0]["options"] = {"api_key": "PLANTED-stored", "client": {"model": "large"}}
    run = train(judged_run, "train.keep_checkpoints=1").output
    (run / ".surefit-files.jsonl").unlink()
    for path in (run / "config.yaml", run / "summary.json", run / "checkpoints/step-2/checkpoint.json"):
        path.write_text(path.read_text().replace(MASK, "PLANTED-stored"))
    assert invoked("report", run).returncode == 0
    assert "PLANTED" not in (run / "report.html").read_text()
    assert train(run / "config.yaml", "train.steps=3").step == 3
    assert leaks(snapshot(run)) == []


def test_settings_that_only_look_like_secrets_are_kept():
    plain = {"answer_key": "gold", "eos_token": "</s>", "max_tokens": "9", "api_key_env": "KEY", "keywords": ["tea"]}
    plain |= {"url": "http://judge:80/@me?model=a", "tokenizer": "a/b", "author": "me", "password": "", "top_k": 3}
    plain |= {"required_keys": ["name", "age"], "key": "final", "close_token": "</answer>", "pass_marker": "PASSED"}
    plain |= {"required_headers": ["# Introduction"], "signature": "def solve(x)"}
    assert without_secrets(plain) == plain
    hidden = {"key": "k8d2x0", "token": "qWeRtYuIoPaSdFgH", "api_key": "tea", "db_pass": "tea", "auth": ["me", "tea"]}
    assert "tea" not in str(shown := without_secrets(hidden))
    assert shown["key"] == shown["token"] == "<secret>"


@pytest.mark.slow
@pytest.mark.parametrize("is_run", [False, True])
def test_only_the_model_is_pushed_or_exported(config, hub, pushed, tmp_path, is_run):
    run = train(config).output
    folder = run / "model" if is_run else Path(shutil.copytree(run / "model", tmp_path / "folder"))
    model = {path.name for path in folder.iterdir()} | {"README.md"}
    private = [".env", "train.jsonl", "data.json", "optimizer.pt", "state.safetensors", "training_args.bin", "run.py"]
    for name in [*private, "checkpoint-5/model.safetensors", *["README.md"] * is_run]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("PLANTED")
    if not is_run:
        (folder / "README.md").write_text("My card")
    hub.files = {}
    result = pushed(run if is_run else folder, "--public")
    assert (result.returncode, set(hub.files), leaks(hub.files)) == (0, model, []), result.stderr
    assert "not part of the model, and are left out: .env" in result.stderr
    assert invoked("export", run if is_run else folder, tmp_path / "out").returncode == 0
    assert {path.name: content for path, content in snapshot(tmp_path / "out").items()} == hub.files


def test_a_models_own_code_is_pushed_with_it(model, hub, pushed, tmp_path):
    folder = Path(shutil.copytree(model(), tmp_path / "folder"))
    settings = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling_own.Own"}}
    (folder / "config.json").write_text(json.dumps(settings))
    for name, code in {"modeling_own": "from .layers import Own", "layers": "", "upload": "KEY = 1"}.items():
        (folder / f"{name}.py").write_text(code)
    assert pushed(folder).returncode == 0
    assert {name for name in hub.files if name.endswith(".py")} == {"modeling_own.py", "layers.py"}
