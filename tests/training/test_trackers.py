"""With the trackers' real clients, offline."""

import socket
from pathlib import Path

import pytest

from surefit.training import trackers

from running import Heard, metrics, train


@pytest.mark.slow
def test_each_tracker_gets_every_step_also_across_a_resume(config, tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    heard, output = Heard(terminate_at=2), Path(config["output"])
    config["train"]["sample_prompts"] = ["A private question"]
    config["track"] = {"tensorboard": True, "wandb": {"mode": "offline"}, "mlflow": True}
    with pytest.raises(KeyboardInterrupt):
        train(config, heard=heard)
    client, run = MlflowClient(), (output / ".mlflow-id").read_text()
    assert client.get_run(run).info.status == "KILLED"
    train(config, heard=heard)
    assert client.get_run(run).info.status == "FINISHED"
    assert [text for text in heard.warnings if "metrics" in text] == []
    losses = pytest.approx(metrics(output, "loss"))
    history = client.get_metric_history(run, "loss")
    assert [entry.value for entry in sorted(history, key=lambda entry: entry.step)] == losses
    board = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [event.tensor_proto.float_val[0] for event in board.Tensors("loss")] == losses
    logs = b"".join(
        file.read_bytes() for file in output.glob(f"wandb/offline-*/run-{(output / '.wandb-id').read_text()}.wandb")
    )
    assert [loss for loss in metrics(output, "loss") if repr(loss).encode()[:12] not in logs] == []
    for sent in (logs, client.get_run(run).data.tags["config"].encode()):
        assert b"batch_size" in sent and b"A private question" not in sent


def test_a_tracker_that_hangs_does_not_hold_the_run(config, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        heard = Heard()
        assert train(config, f"track.mlflow.uri=http://127.0.0.1:{silent.getsockname()[1]}", heard=heard).step == 3
        assert any(text.startswith("mlflow is not responding") for text in heard.warnings)


def test_a_tracker_that_fails_does_not_stop_the_run(config, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    heard = Heard()
    assert train(config, "track.mlflow.uri=no-such-store://here", heard=heard).step == 3
    assert any(text.startswith("mlflow failed, and gets no more metrics") for text in heard.warnings)
