"""The loaded model: that it is the one its tokenizer speaks to, that it is whole, and that all of it can learn."""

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

MOST_RENUMBERED = 0.05  # a model's variants rename their reserved tokens
MOST_IDLE = 0.25  # of tensors that nobody named: some architectures carry a few that the loss does not reach


def check_tokenizer(config: Config, vocabulary: Vocabulary, reporter: Reporter) -> None:
    model = config.model
    if not model.tokenizer:
        return
    try:
        own = load_tokenizer(model.name, model.revision, model.trust_remote_code).get_vocab()
    except Diagnosis:
        return  # the model has none, which is what the key is for
    given = vocabulary.tokenizer.get_vocab()
    moved = sorted((number, token) for token, number in own.items() if given.get(token) != number)
    if len(moved) > MOST_RENUMBERED * len(own):
        number, token = moved[len(moved) // 2]
        reporter.fail(
            Diagnosis(
                "wrong-tokenizer",
                f"{model.tokenizer} is not the tokenizer that {model.name} was trained with",
                saw=f"{len(moved):,} of {len(own):,} tokens differ: {token!r} is {number} to the model, "
                f"and {given.get(token, 'unknown')} to this tokenizer",
                help="remove model.tokenizer; to borrow its template, name it in data.chat_template",
            )
        )


def is_finite(tensor: Tensor) -> bool:
    """With no copy of it."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def check_weights(model: Model, corpus: Corpus, loader: ShardedLoader, world: World, reporter: Reporter) -> None:
    own = []
    for name, weight in model.network.named_parameters():
        own += [] if is_finite(loader.held(weight)[1]) else [name]
        liveness.tick()
    damaged = list(dict.fromkeys(name for theirs in world.gather("looking at the weights", own) for name in theirs))
    if not damaged:
        return
    at, table = "", model.base.get_input_embeddings().weight
    if not is_finite(table):
        tokens = set((~table.isfinite().all(1)).nonzero()[:, 0].tolist())
        examples = chain(*corpus.parts, *(sample.examples for sample in corpus.samples))
        user = next((example for example in examples if tokens.intersection(example.input_ids.tolist())), None)
        at = f"the embedding of token {min(tokens)}" + (f", on {user.place}" if user else "")
    narrow = "; if a weight is over 65,504, set train.precision to bf16 or fp32" * (model.hardware.precision == "fp16")
    message = f"{len(damaged)} of the loaded tensors hold NaN or infinity"
    hint = f"download or export the model again{narrow}"
    found = Diagnosis("damaged-weights", message, at=at, saw=", ".join(damaged[:4]), help=hint)
    reporter.fail(model.hardware.overflowed(found))


def check_causal(model: Model, example: Example, world: World, reporter: Reporter) -> None:
    """A model that sees the token that it is to predict soon reaches a loss of 0, and has learned nothing."""
    try:
        own = influence_of_later_tokens(model, example)
    except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError) as error:  # its first use
        frame = traceback.extract_tb(error.__traceback__)[-1]
        at = f"{frame.filename.rpartition('-packages/')[2]}:{frame.lineno} in {frame.name}"
        hint = "look at model.config; under LoRA, name plain linear layers in adapter.targets"
        raise Diagnosis(
            "cannot-run", "the model fails on its first example", at=at, saw=describe(error), help=hint
        ) from error
    leak = max(world.gather("what the model sees", own))
    # Later tokens change the sizes of the experts' products, and with them the rounding of earlier ones.
    if leak > tolerance(model) and leak > max(world.gather("the model's rounding", measured_tolerance(model, example))):
        saw = f"changing the end of an example changes what comes before it, by {leak:.1e}"
        hint = "this is an encoder such as BERT, or its config turns causal attention off; choose a generative model"
        reporter.fail(
            Diagnosis("sees-the-future", "the model sees the tokens that it is to predict", saw=saw, help=hint)
        )


def check_gradients(objective: Objective, norm: float) -> None:
    """After a few updates, in which only an expert or a layer that is dropped at random may go without."""
    config, engine, reporter = objective.config, objective.engine, objective.engine.reporter
    if not norm and objective.always_has_gradient:
        hint = "the loss does not depend on the trained weights: look at the model's weights, and at adapter.targets"
        hint += "\na soft prompt may lie beyond the reach of a sliding window" * bool(
            objective.policy.inputs.added_tokens
        )
        reporter.fail(Diagnosis("no-gradient", "the gradient is zero throughout", help=hint))
    if any(value for key, value in config.architecture.text.to_dict().items() if key.endswith("layerdrop")):
        return
    adapter = config.adapter
    are_named = isinstance(adapter, LoraAdapter) and (adapter.targets != "all-linear" or adapter.modules_to_save)
    for learner in engine.learners.values():
        own = [name for name in learner.trained_names if name not in learner.got_gradient and ".experts." not in name]
        first, *others = engine.world.gather("which weights got a gradient", own)
        missed = [name for name in first if all(name in theirs for theirs in others)]
        message = f"{len(missed)} of the {len(learner.trained_names)} tensors that are to be trained get no gradient"
        if len(missed) > (0 if are_named else MOST_IDLE * len(learner.trained_names)):
            hint = "the loss does not depend on them" + "; leave them out of adapter.targets" * bool(adapter)
            reporter.fail(Diagnosis("no-gradient", message, saw="\n".join(missed[:6]), help=hint))
        elif missed:
            reporter.warn(f"{message}, and will not learn, such as {missed[0]}")
