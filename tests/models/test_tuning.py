"""The fused layers are the ones that run. test_equivalence.py holds their results to the plain model's."""

import pytest
import torch

from surefit.models.tuning import untune
from surefit.training.assembling import assemble

from running import Heard, prepared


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
        ("llama", "{rank: 4}", {"_RmsNorm", "_SwiGlu", "_Rotated", "_Tiled", "_LoraLinear", "_LinearLoss"}),
        ("llama", "{rank: 4, dropout: 0.1}", {"_Dropout", "AddmmBackward0"}),
        ("t5", "null", {"_RmsNorm", "_Tiled"}),
        ("gpt2", "null", {"GeluBackward0", "_Tiled"}),
    ],
)
def test_they_outlast_a_step_and_an_evaluation(config, model, kind, adapter, expected):
    ready = prepared(config, f"model.name={model(kind)}", f"adapter={adapter}")
    run, examples = assemble(ready, Heard()), ready.corpus.steps.examples(1)
    run.objective.step(examples, 1e-3)
    run.objective.probe(examples)
    assert expected <= operations(run.model.train()(examples).total)


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_lora_on_quantized_weights_equals_pefts(config, quantize):
    ready = prepared(config, f"model.quantize={quantize}", "adapter={rank: 4}")
    ours, examples = assemble(ready, Heard()).model.train(), ready.corpus.steps.examples(1)
    weights = list(ours.trainable().values())
    for weight in weights:
        weight.data += torch.randn_like(weight) * 0.1

    def gradient():
        loss = ours(examples).total
        return operations(loss), torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    used, found = gradient()
    untune(ours.network)
    plain, expected = gradient()
    assert "AddmmBackward0" in used - plain
    assert (found - expected).norm() / expected.norm() < (1e-4 if quantize == "nf4" else 2e-2)
