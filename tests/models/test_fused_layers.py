"""The fused layers are the ones that run. test_equivalence.py holds their results to the plain model's."""

import pytest
import torch

from surefit.kernels.attention import VARLEN_GROUPS_HEADS
from surefit.models.fastpath.fused_layers import unfuse_layers

from counting import FakeGpu
from running import prepared, trainer_of
from triton_checks import only_counted


def operations(output):
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {type(node).__name__.removesuffix("Backward") for node in seen}


@pytest.mark.parametrize(
    ("kind", "adapter", "expected"),
    [
        ("llama", "{rank: 4}", {"_RmsNorm", "_Gated", "_Rotated", "_Tiled", "_LoraLinear", "_LinearLoss"}),
        ("llama", "{rank: 4, dropout: 0.1}", {"_Dropout", "AddmmBackward0"}),
        ("t5", "null", {"_RmsNorm", "_Tiled"}),
        ("gpt2", "null", {"GeluBackward0", "_Tiled"}),
    ],
)
def test_they_outlast_a_step_and_an_evaluation(config, model, kind, adapter, expected):
    ready = prepared(config, f"model.name={model(kind)}", f"adapter={adapter}")
    run, examples = trainer_of(ready), ready.corpus.steps.examples(1)
    run.objective.step(examples, 1e-3)
    run.objective.probe(examples)
    assert expected <= operations(run.model.train()(examples).total)


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_lora_on_quantized_weights_equals_pefts(config, quantize):
    ready = prepared(config, f"model.quantize={quantize}", "adapter={rank: 4}")
    ours, examples = trainer_of(ready).model.train(), ready.corpus.steps.examples(1)
    weights = list(ours.trainable().values())
    for weight in weights:
        weight.data += torch.randn_like(weight) * 0.1

    def gradient():
        loss = ours(examples).total
        return operations(loss), torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    used, found = gradient()
    unfuse_layers(ours.network)
    plain, expected = gradient()
    assert "AddmmBackward0" in used - plain
    assert (found - expected).norm() / expected.norm() < (1e-4 if quantize == "nf4" else 2e-2)


def test_a_lora_micro_batch_of_32_layers_takes_few_operations(config, model):
    """The first release took 4,389. Every layer after the first takes the same, so two small models tell."""

    def counted(layers):
        name = f"model.name={model(num_hidden_layers=layers)}"
        ready = prepared(config, name, "adapter={rank: 4}", "train.precision=bf16")
        ours = trainer_of(ready).model.train()
        with FakeGpu() as gpu, only_counted(gpu):
            gpu.move(ours)
            with gpu.counted() as count:
                ours(ready.corpus.steps.examples(1)).total.backward()
        assert all(weight.grad is not None for weight in ours.trainable().values())
        return count.total

    one, two = counted(1), counted(2)
    repeating = 0 if VARLEN_GROUPS_HEADS else 4  # torch 2.11 has to repeat keys and values, and sum their gradients
    assert one + 31 * (two - one) <= 4389 // 2 + 32 * repeating


@pytest.mark.parametrize("targets", ["[q_proj, v_proj]", "[k_proj, o_proj, up_proj, down_proj]", "[down_proj]"])
@pytest.mark.parametrize("hooked", [False, True])
def test_any_projections_can_be_joined(config, targets, hooked):
    ready = prepared(config, f"adapter={{rank: 4, targets: {targets}}}")
    ours, examples, called = trainer_of(ready).model.train(), ready.corpus.steps.examples(1), set()
    weights = list(ours.trainable().values())
    for weight in weights:
        weight.data += torch.randn_like(weight) * 0.1
    watched = {layer for name, layer in ours.named_modules() if hooked and name.endswith(("_proj", "layernorm"))}
    for layer in watched:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    found = torch.autograd.grad(ours(examples).total, weights)
    assert called == watched
    unfuse_layers(ours.network)
    torch.testing.assert_close(found, torch.autograd.grad(ours(examples).total, weights), rtol=1e-3, atol=1e-3)
