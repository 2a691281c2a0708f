from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import surefit
from surefit.config import OptimizerConfig
from surefit.core.events import Sampled
from surefit.training.lr_schedule import learning_rate

import tiny
from running import Heard, altered, metrics, prepared, refusal, summary, train, weights, write_rows


def test_what_a_run_leaves(config):
    config["data"]["eval_share"] = 0.1
    config["train"]["eval_every"] = 2
    result = surefit.train(surefit.Config(**config))
    lines = metrics(result.output)
    assert [(line["step"], "eval_loss" in line) for line in lines] == [
        *[(0, True), (1, False), (2, False), (2, True), (3, False), (3, True)]
    ]
    examples = prepared(config).corpus.steps.examples(1)
    assert lines[1].keys() == {"step", "loss", "grad_norm", "lr", "tokens", "supervised_tokens"}
    assert lines[1]["tokens"] == sum(len(example.input_ids) for example in examples)
    assert lines[1]["supervised_tokens"] == sum((example.labels != -100).sum() for example in examples)
    assert (result.status, result.step, result.eval_loss) == ("done", 3, lines[-1]["eval_loss"])
    assert summary(result.output)["diagnosis"] is None
    assert summary(result.output)["versions"]["torch"] == torch.__version__
    assert {file.suffix for file in result.output.glob("*/**/*.*")} <= {".json", ".safetensors", ".jinja"}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(lr=1.0, schedule=schedule, warmup_steps=2)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx(rates)


def test_a_run_equals_a_plain_torch_loop(config):
    settings = "optimizer={lr: 0.01, weight_decay: 0.5, clip: 0.2, betas: [0.8, 0.9], eps: 1e-3, schedule: linear}"
    train(config, settings, "objective.label_smoothing=0.2")
    steps, plain = prepared(config).corpus.steps, tiny.load(config["model"]["name"])
    groups = [{"params": [p for p in plain.parameters() if p.ndim == n], "weight_decay": 0.5 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.8, 0.9), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 3)
    for line in metrics(config["output"]):
        examples = steps.examples(line["step"])
        logits = torch.cat([plain(torch.tensor(example.input_ids)[None]).logits[0, :-1] for example in examples])
        labels = torch.cat([torch.tensor(example.labels[1:]).long() for example in examples])
        loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        assert norm > 0.2
        expected = [loss.item(), norm.item(), schedule.get_last_lr()[0]]
        assert [line["loss"], line["grad_norm"], line["lr"]] == pytest.approx(expected, rel=1e-5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(weights(config["output"]), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit", "adafactor", "sgd"])
def test_every_optimizer_learns(config, optimizer):
    rate = 0.5 if optimizer == "sgd" else 0.01
    train(config, f"optimizer={{name: {optimizer}, lr: {rate}}}", "train.steps=12", "data.eval_share=0.1")
    before, after = metrics(config["output"], "eval_loss")
    assert after < before - 1


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["null", "{rank: 4}", "{type: prompt}"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_half_precision_follows_fp32(config, model, kind, precision, adapter):
    shared = f"model.name={model(kind)}", f"adapter={adapter}", "train.steps=2", "optimizer.lr=1e-3"
    train(config, *shared, f"train.precision={precision}")
    train(config, *shared, f"output={config['output']}32")
    for name, tolerance in (("loss", 0.01), ("grad_norm", 0.1)):
        found, expected = metrics(config["output"], name), metrics(config["output"] + "32", name)
        assert found != expected
        assert found == pytest.approx(expected, rel=tolerance)


def test_an_fp16_step_that_overflows_is_repeated_not_skipped(config, tmp_path):
    rows = f"data.train={write_rows(tmp_path / 'short.jsonl', [{'input_ids': [5, 6]}])}"
    heard = Heard()
    train(config, rows, "train.precision=fp16", "train.steps=1", heard=heard)
    train(config, rows, "train.steps=1", f"output={config['output']}32")
    assert "repeating the step" in heard.notes
    assert metrics(config["output"], "grad_norm") == pytest.approx(
        metrics(config["output"] + "32", "grad_norm"), rel=0.02
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "1 missing: model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "1 misshapen: model.norm.weight"),
    ],
)
def test_weights_are_loaded_strictly(config, tmp_path, change, cause):
    assert cause in refusal("bad-weights", train, config, altered(tmp_path, change))


def test_a_model_that_the_last_step_ruined_is_not_exported(config):
    assert "after step 1" in refusal("not-finite", train, config, "train.steps=1", "optimizer.lr=1e30")
    assert not Path(config["output"], "model").exists()


def test_pickled_weights_are_never_read(config, tmp_path):
    folder = Path(tiny.save("llama", tmp_path / "pickled"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "safetensors" in refusal("bad-weights", train, config, f"model.name={folder}")


@pytest.mark.slow
def test_early_stopping_exports_the_best_step(config, tmp_path):
    few = write_rows(tmp_path / "few.jsonl", tiny.orders()[:1])
    settings = f"data={{train: {few}, eval: {tiny.ORDERS}}}", "optimizer={lr: 0.03, schedule: constant}"
    result = train(
        config, *settings, "train.steps=90", "train.eval_every=3", "train.patience=2", "train.keep_checkpoints=1"
    )
    losses = metrics(config["output"], "eval_loss")
    best = 3 * losses.index(min(losses))
    assert 0 < best == summary(config["output"])["exported_step"] == result.step - 6 < 84
    assert result.eval_loss == min(losses)
    train(config, *settings, f"train.steps={best}", f"output={config['output']}2")
    torch.testing.assert_close(weights(config["output"]), weights(config["output"] + "2"), rtol=0, atol=0)


def test_sample_prompts_are_answered_before_and_after_and_change_nothing(config, model):
    heard, dropping = Heard(), f"model.name={model(dropout=0.2)}"
    train(config, dropping, "train.sample_prompts=A latte", heard=heard)
    train(config, dropping, f"output={config['output']}2")
    before, after = (event for event in heard if isinstance(event, Sampled))
    assert (before.when, after.when) == ("before", "after") and before.answer != after.answer
    assert before.answer.endswith(" … (cut at 64 tokens)")
    assert metrics(config["output"]) == metrics(config["output"] + "2")


def test_the_models_config_can_be_overridden(config, model):
    train(config, f"model.name={model(dropout=0.2)}", "model.config.attention_dropout=0.0")
    train(config, f"output={config['output']}2")
    assert metrics(config["output"]) == metrics(config["output"] + "2")
    assert "attention_dropout?" in refusal("bad-config", train, config, "model.config.atention_dropout=0")


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", ["null", "{rank: 4}"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "t5"])
def test_a_gpu_follows_the_cpu(config, model, kind, adapter):
    heard, shared = Heard(), (f"model.name={model(kind)}", f"adapter={adapter}", "optimizer.lr=1e-3")
    train(config, *shared, "train.device=cuda", "train.precision=auto", heard=heard)
    train(config, *shared, f"output={config['output']}2")
    assert not heard.warnings
    assert "packed micro-batches" in heard.notes
    assert metrics(config["output"], "loss") == pytest.approx(metrics(config["output"] + "2", "loss"), rel=0.02)
