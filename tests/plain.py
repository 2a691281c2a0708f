"""A run beside the plain model that it must agree with."""

import peft
import pytest
import torch

import tiny


def log_probs_alone(network, example, temperature=1.0):
    ids, labels = (torch.tensor(side).long()[None] for side in (example.input_ids, example.labels))
    logits = network(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).logits[0]
    answer = labels[0][labels[0] != -100]
    logits = logits[-len(answer) - 1 : -1] if example.layout.answer_continues_prompt else logits
    return (logits / temperature).log_softmax(1).gather(1, answer[:, None])[:, 0]


def twin_of(run):
    """The plain model, with the trained weights as they are now."""
    plain = tiny.load(run.config.model.name)
    if run.config.adapter:
        plain = peft.get_peft_model(plain, run.model.network.active_peft_config)
    for name, parameter in run.model.trainable().items():
        plain.get_parameter(name).data.copy_(parameter)
    return plain.eval()


def moved(run):
    torch.manual_seed(0)
    for parameter in run.model.trainable().values():
        parameter.data += torch.randn_like(parameter) * 0.02
    return twin_of(run)


def assert_follows_gradient(run, plain, loss, found):
    loss.backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    for name, parameter in run.model.trainable().items():
        theirs = plain.get_parameter(name)
        torch.testing.assert_close(theirs.data - parameter.data, theirs.grad, rtol=2e-3, atol=2e-5)


SGD = "optimizer={name: sgd, lr: 1, clip: 0}", "train.micro_batch_tokens=200"


def rollouts_of(run, examples):
    """Takes a step, and returns its metrics and its answers."""
    found = run.objective.step(examples, 1.0)
    return found, [rollout for group in run.objective._latest[1] for rollout in group]
