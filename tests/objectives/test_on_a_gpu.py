"""Every objective's step on the fake GPU: its result, how often the host waits, and how many kernels it launches."""

from types import SimpleNamespace

import pytest
import torch

import aligning
from counting import CUDA, FakeGpu
from running import prepared, trainer_of

LORA, BF16, WHOLE = "adapter={rank: 4}", "train.precision=bf16", "train.micro_batch_tokens=4000"
# An update waits once, and so does each pass that scores a step's answers beforehand. Sampling is counted elsewhere.
WAITS = {"sft": 1, "reward": 1, "dpo": 2, "kto": 4, "grpo": 3, "ppo": 6}
# With LoRA on two layers, in bf16, in one micro-batch. Lower a figure when the code gets better.
OPERATIONS = {"sft": 318, "reward": 360, "dpo": 538, "kto": 857, "grpo": 562, "ppo": 1934}
ROOM = 1.02 if torch.__version__ >= "2.13" else 1.15  # torch 2.11 has to repeat grouped heads, among other things


@pytest.fixture
def ready(config, on_pairs, on_prompts):
    def prepare(objective, *overrides):
        base = {"sft": config, "grpo": on_prompts, "ppo": on_prompts}.get(objective, on_pairs)
        own = prepared(base, *aligning.OBJECTIVES.get(objective, ()), *overrides)
        return trainer_of(own), own.corpus.steps.examples

    return prepare


def on_the_cpu(run, examples):
    """Returns a step's metrics, and a sampler that gives the step's answers again."""
    answers = []
    if sampler := getattr(run.objective, "rollout_source", None):
        run.objective.rollout_source = SimpleNamespace(
            rollouts=lambda *asked: answers.append(sampler.rollouts(*asked)) or answers[0]
        )
    return run.objective.step(examples, 0.0), SimpleNamespace(rollouts=lambda *_: answers[0])


def counted_step(gpu, run, examples):
    with gpu.counted() as count:
        metrics = run.objective.step(examples, 0.0)
    return metrics, count


@pytest.mark.parametrize("objective", WAITS)
def test_a_step_gives_the_cpus_result_and_waits_for_no_micro_batch(ready, objective):
    run, examples = ready(objective, LORA, "train.micro_batch_tokens=100")
    assert run.model.shares_prefixes == (objective != "sft")
    expected, sampler = on_the_cpu(run, examples(1))
    with FakeGpu() as gpu:
        run = gpu.moved(run)
        run.objective.rollout_source = sampler
        found, count = counted_step(gpu, run, examples(1))
    assert count.operations["scaled_dot_product_attention_backward"] >= 4  # of two layers
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert len(count.waits) == WAITS[objective], count.waits


@pytest.mark.slow
@pytest.mark.parametrize("objective", OPERATIONS)
def test_a_step_launches_no_more_kernels_than_it_did(ready, objective):
    run, examples = ready(objective, LORA, BF16, WHOLE)
    _, sampler = on_the_cpu(run, examples(2))
    with FakeGpu() as gpu:
        run = gpu.moved(run)
        run.objective.rollout_source = sampler
        run.objective.step(examples(2 if objective in ("grpo", "ppo") else 1), 0.0)  # the optimizer makes its state
        metrics, count = counted_step(gpu, run, examples(2))
    assert metrics["grad_norm"] > 0
    assert count.operations["_fused_adamw_"] and count.operations["_varlen_attn_backward"]
    assert count.total <= OPERATIONS[objective] * ROOM, count.operations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "objective", "overrides"),
    [
        ("t5", "sft", []),
        ("t5", "dpo", ["train.recompute=true"]),
        ("gemma2", "dpo", ["train.recompute=true"]),
        ("gpt2", "reward", []),
        ("llama", "sft", [LORA, "data.chat_template=chatml"]),
        ("llama", "dpo", ["adapter={type: prompt, virtual_tokens: 3}"]),
    ],
)
def test_other_architectures_give_the_cpus_result(ready, model, kind, objective, overrides):
    run, examples = ready(objective, f"model.name={model(kind)}", WHOLE, *overrides)
    expected = run.objective.step(examples(1), 0.0)
    with FakeGpu() as gpu:
        found, count = counted_step(gpu, gpu.moved(run), examples(1))
    assert run.model.packed
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert len(count.waits) == WAITS[objective], count.waits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "objective", "flash", "calls"),
    [("t5", "sft", True, 6), ("gemma2", "sft", True, 0), ("gpt2", "sft", True, 2), ("llama", "dpo", False, 4)],
)
def test_kernels_do_not_grow_with_the_sequences(ready, model, kind, objective, flash, calls):
    """With dropout, and in fp16, as on a T4. Gemma 2's capped scores are batched products, and no call of SDPA."""
    name = f"model.name={model(kind, dropout=0.1)}"
    run, examples = ready(objective, name, LORA, BF16 if flash else "train.precision=fp16", WHOLE)
    with FakeGpu(flash) as gpu:
        run = gpu.moved(run)
        run.objective.step(examples(1), 0.0)
        few, many = (
            counted_step(gpu, run, rows)[1] for rows in (examples(2), [*examples(3), *examples(1), *examples(2)])
        )
    assert few.operations["scaled_dot_product_attention"] == calls
    assert many.total == few.total, many.operations - few.operations


def test_a_position_bias_spans_one_sequence(ready, model):
    run, examples = ready("sft", f"model.name={model('t5')}", WHOLE)
    rows, sizes = examples(1) * 4, []
    for layer in run.model.modules():
        if hasattr(layer, "compute_bias"):
            layer.register_forward_hook(lambda _, __, outputs: sizes.append(outputs[1].shape[-1]))
    with FakeGpu() as gpu:
        gpu.move(run.model)(rows)
    assert len(sizes) == 6
    assert max(sizes) < max(len(row.input_ids) for row in rows) + 16


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.all()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(3).to(CUDA, non_blocking=True),
        lambda x: x.copy_(torch.ones(3)),
    ],
)
def test_the_fake_gpu_sees_each_kind_of_wait(wait):
    with FakeGpu() as gpu:
        x = torch.ones(3).pin_memory().to(CUDA, non_blocking=True) * torch.tensor(2.0)
        assert not gpu.count.waits
        wait(x)
        assert len(gpu.count.waits) == 1
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.arange(3)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", ["sft", "reward", "dpo", "kto"])
def test_a_real_gpu_waits_as_often(ready, objective):
    run, examples = ready(objective, LORA, "train.device=cuda", "train.precision=auto", "train.micro_batch_tokens=100")
    assert run.model.packed and run.model.shares_prefixes == (objective != "sft")
    run.objective.step(examples(1), 0.0)
    with pytest.warns(UserWarning, match="called a synchronizing") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run.objective.step(examples(2), 0.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == WAITS[objective], waits
