"""Checks that the model matches its tokenizer, has finite weights, is causal and gets gradients."""

import traceback
from itertools import chain

import torch
from torch import Tensor

from surefit.config import Config, LoraAdapter
from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.core.world import World
from surefit.data.corpus import Corpus
from surefit.data.examples import Example
from surefit.data.tokenization.vocabulary import Vocabulary, load_tokenizer
from surefit.models.fastpath.proofs import influence_of_later_tokens, measured_tolerance, tolerance
from surefit.models.model import Model
from surefit.models.sharded_loading import ShardedLoader
from surefit.objectives import Objective

MAX_RENUMBERED_SHARE = 0.05  # A model's variants rename their reserved tokens.
MAX_SHARE_WITHOUT_GRADIENT = 0.25  # Some architectures have a few tensors that the loss does not reach.


def check_tokenizer(config: Config, vocabulary: Vocabulary, reporter: Reporter) -> None:
    model = config.model
    if not model.tokenizer:
        return
    try:
        original = load_tokenizer(model.name, model.revision, model.trust_remote_code).get_vocab()
    except Diagnosis:
        return  # The model has no tokenizer, which is what `model.tokenizer` is for.
    given = vocabulary.tokenizer.get_vocab()
    renumbered = sorted((number, token) for token, number in original.items() if given.get(token) != number)
    if len(renumbered) > MAX_RENUMBERED_SHARE * len(original):
        number, token = renumbered[len(renumbered) // 2]
        message = f"{model.tokenizer} is not the tokenizer that {model.name} was trained with"
        saw = f"{len(renumbered):,} of {len(original):,} tokens differ: {token!r} is {number} to the model, "
        saw += f"and {given.get(token, 'unknown')} to this tokenizer"
        hint = "remove model.tokenizer; to use only its chat template, name it in data.chat_template"
        reporter.fail(Diagnosis("wrong-tokenizer", message, saw=saw, help=hint))


def is_finite(tensor: Tensor) -> bool:
    """Test the tensor without allocating another of its size."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def check_weights(model: Model, corpus: Corpus, loader: ShardedLoader, world: World, reporter: Reporter) -> None:
    local = []
    for name, weight in model.network.named_parameters():
        if not is_finite(loader.local_slice(weight)[1]):
            local.append(name)
        liveness.tick()
    damaged = list(dict.fromkeys(name for names in world.gather("the check of the weights", local) for name in names))
    if not damaged:
        return
    at, table = "", model.base.get_input_embeddings().weight
    if not is_finite(table):
        tokens = set((~table.isfinite().all(1)).nonzero()[:, 0].tolist())
        examples = chain(*corpus.subsets, *(sample.examples for sample in corpus.samples))
        user = next((example for example in examples if tokens.intersection(example.input_ids.tolist())), None)
        at = f"the embedding of token {min(tokens)}" + (f", on {user.place}" if user else "")
    message, hint = f"{len(damaged)} of the loaded tensors hold NaN or infinity", "download or export the model again"
    if model.hardware.precision == "fp16":
        hint += "; if a weight is over 65,504, set train.precision to bf16 or fp32"
    found = Diagnosis("damaged-weights", message, at=at, saw=", ".join(damaged[:4]), help=hint)
    reporter.fail(model.hardware.with_fp32_remedy(found))


def check_causal(model: Model, example: Example, world: World, reporter: Reporter) -> None:
    """Refuse a model that can see the token it must predict. It would reach a loss of 0 and learn nothing."""
    try:
        local = influence_of_later_tokens(model, example)
    except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        at = f"{frame.filename.rpartition('-packages/')[2]}:{frame.lineno} in {frame.name}"
        hint = "check model.config; under LoRA, name only plain linear layers in adapter.targets"
        message = "the model fails on its first example"
        raise Diagnosis("cannot-run", message, at=at, saw=describe(error), help=hint) from error
    leak = max(world.gather("the check of causality", local))
    # Later tokens change the sizes of the experts' products, and with them the rounding of earlier ones.
    if leak > tolerance(model) and leak > max(world.gather("the model's rounding", measured_tolerance(model, example))):
        saw = f"changing the end of an example changes the outputs before it, by {leak:.1e}"
        hint = "this is an encoder such as BERT, or its config turns causal attention off; choose a generative model"
        reporter.fail(Diagnosis("sees-the-future", "the model can see the tokens it must predict", saw=saw, help=hint))


def check_gradients(objective: Objective, norm: float) -> None:
    """Require a gradient for each trained tensor in the rehearsal, except in experts and under LayerDrop."""
    config, engine, reporter = objective.config, objective.engine, objective.engine.reporter
    if not norm and objective.always_has_gradient:
        hint = "the loss does not depend on the trained weights: check the model's weights and adapter.targets"
        if objective.policy.inputs.added_tokens:
            hint += "\na soft prompt may lie outside the model's sliding attention window"
        reporter.fail(Diagnosis("no-gradient", "the gradient is zero for every weight", help=hint))
    if any(value for key, value in config.architecture.text.to_dict().items() if key.endswith("layerdrop")):
        return
    adapter = config.adapter
    are_named = isinstance(adapter, LoraAdapter) and (adapter.targets != "all-linear" or adapter.modules_to_save)
    for learner in engine.learners.values():
        local = [name for name in learner.trained_names if name not in learner.got_gradient and ".experts." not in name]
        first, *others = engine.world.gather("which weights got a gradient", local)
        missed = [name for name in first if all(name in names for names in others)]
        message = f"{len(missed)} of the {len(learner.trained_names)} trainable tensors get no gradient"
        if len(missed) > (0 if are_named else MAX_SHARE_WITHOUT_GRADIENT * len(learner.trained_names)):
            hint = "the loss does not depend on them" + "; leave them out of adapter.targets" * bool(adapter)
            reporter.fail(Diagnosis("no-gradient", message, saw="\n".join(missed[:6]), help=hint))
        elif missed:
            reporter.warn(f"{message} and will not learn; one of them is {missed[0]}")
