"""Running out of memory is answered by cutting smaller. The allocator itself refuses, in every test here."""

import pytest
import torch

from surefit.models.host_memory import oom_kills
from surefit.models.language_model import LanguageModel

from running import LAYOUTS, Heard, assert_like_run, assert_same_run, refusal, summary, train


def refusing(when):
    """In the backward pass, so that part of the gradients is there already."""

    def hook(module, _, output):
        if type(module).__name__ == "LlamaMLP" and output.requires_grad and when(output.shape[1]):
            output.register_hook(lambda _: torch.empty(1 << 50))

    return torch.nn.modules.module.register_module_forward_hook(hook)


@pytest.mark.slow
@pytest.mark.parametrize("from_step", [0, 2])
def test_the_step_is_repeated_in_smaller_parts_with_the_same_result(config, tmp_path, from_step):
    heard = Heard()
    with refusing(lambda tokens: tokens > 120 and len(heard.steps) >= from_step):
        train(config, "train.batch_size=12", heard=heard)
    assert 1 < heard.notes.count("out of memory in a micro-batch") < 4
    assert_like_run(config["output"], train(config, "train.batch_size=12", f"output={tmp_path / 'roomy'}").output, 1e-5)


def test_the_repeat_has_the_dropout_of_a_run_that_was_cut_so_from_the_start(config, model, tmp_path):
    settings = f"model.name={model(dropout=0.2)}", "checks.rehearsal=false"
    with refusing(lambda tokens: tokens > 120):
        train(config, *settings, "train.micro_batch_tokens=200")
    assert_same_run(
        config["output"], train(config, *settings, "train.micro_batch_tokens=75", f"output={tmp_path / 'b'}").output
    )


def test_an_example_that_is_too_large_alone_turns_on_recomputation(config, tmp_path):
    heard = Heard()
    with refusing(lambda _: "recompute=true" not in heard.notes):
        train(config, heard=heard)
    assert "activations recomputed" in heard.notes
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'roomy'}").output, 1e-5)


@pytest.mark.parametrize("recompute", ["auto", "false"])
def test_what_no_cut_can_mend_names_its_row(config, recompute):
    heard = Heard()
    with refusing(lambda tokens: tokens > 90):
        text = refusal("out-of-memory", train, config, f"train.recompute={recompute}", "train.epochs=1", heard=heard)
    assert "96 tokens" in text
    assert "orders.jsonl line" in text
    assert ("recompute=true" in heard.notes) == (recompute == "auto")
    assert summary(config["output"])["status"] == "refused"


def test_another_error_is_not_taken_for_it(config):
    def hook(module, *_):
        if isinstance(module, LanguageModel) and module.training:
            raise RuntimeError("something else")

    with (
        torch.nn.modules.module.register_module_forward_hook(hook),
        pytest.raises(RuntimeError, match="something else"),
    ):
        train(config)


@pytest.mark.slow
def test_a_rank_that_the_kernel_kills_for_memory_restarts_with_a_smaller_cut(config, start, tmp_path):
    config["train"] |= {"steps": 5, "save_every": 2, "batch_size": 8}
    run = start(faults=[(0, "backward", 3, "killed_for_memory")])
    assert run.status() == 0, run.stderr
    assert "restarting from the last checkpoint with train.micro_batch_tokens=" in run.stderr
    assert "resuming from" in run.stderr
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'roomy'}").output)


@pytest.mark.slow
def test_a_row_that_is_too_much_for_the_host_alone_is_named(config, start):
    run = start("train.batch_size=1", "train.recompute=true", faults=[(0, "forward", 1, "killed_for_memory")])
    assert run.status() == 3, run.stderr
    found = summary(config["output"])["diagnosis"]
    assert found["code"] == "out-of-memory"
    assert "the host ran out of memory" in found["message"]
    assert "orders.jsonl line" in found["at"]
    assert "restarting" not in run.stderr


@pytest.mark.parametrize(
    ("membership", "file", "text", "kills"),
    [
        ("0::/job", "sys/fs/cgroup/job/memory.events", "oom 9\noom_kill 2\noom_group_kill 7\n", 2),
        ("4:memory:/job", "sys/fs/cgroup/memory/memory.oom_control", "oom_kill_disable 0\noom_kill 3\n", 3),
        ("0::/", "unrelated", "", 5),
    ],
)
def test_the_kernels_kills_are_counted_in_the_control_group_if_there_is_one(tmp_path, membership, file, text, kills):
    for name, content in {"proc/self/cgroup": membership, "proc/vmstat": "oom_kill 5\n", file: text}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert oom_kills(tmp_path) == kills


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3"])
def test_ranks_restart_from_their_checkpoint_with_the_smaller_cut(config, start, tmp_path, layout):
    config["train"] |= {"steps": 5, "save_every": 2, "batch_size": 8}
    run = start(LAYOUTS[layout], "parallel.processes=2", faults=[(1, "forward", 3, "out_of_memory")])
    assert run.status() == 0, run.stderr
    assert "restarting from the last checkpoint with train.micro_batch_tokens=1" in run.stderr
    assert "resuming from" in run.stderr
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'roomy'}").output)
