"""With the trackers' real clients, offline."""

from pathlib import Path

import pytest

from running import Heard, metrics, train


def test_each_tracker_gets_every_step_also_across_a_resume(config, tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri, heard, output = (tmp_path / "mlflow").as_uri(), Heard(), Path(config["output"])
    config["track"] = {"tensorboard": True, "wandb": {"mode": "offline"}, "mlflow": {"uri": uri}}
    train(config, "train.steps=2", heard=heard)
    train(config, heard=heard)
    assert [text for text in heard.warnings if "metrics" in text] == []
    losses = pytest.approx(metrics(output, "loss"))
    history = MlflowClient(uri).get_metric_history((output / ".mlflow-id").read_text(), "loss")
    assert [entry.value for entry in sorted(history, key=lambda entry: entry.step)] == losses
    board = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [event.tensor_proto.float_val[0] for event in board.Tensors("loss")] == losses
    logs = b"".join(
        file.read_bytes() for file in output.glob(f"wandb/offline-*/run-{(output / '.wandb-id').read_text()}.wandb")
    )
    assert [loss for loss in metrics(output, "loss") if repr(loss).encode()[:12] not in logs] == []


def test_a_tracker_that_fails_does_not_stop_the_run(config, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    heard = Heard()
    assert train(config, "track.mlflow.uri=no-such-store://here", heard=heard).step == 3
    assert any(text.startswith("mlflow failed, and gets no more metrics") for text in heard.warnings)
