"""Loads the model, fits it to the hardware, and joins it to an engine and an objective."""

from dataclasses import dataclass

import torch

from surefit.config import Config
from surefit.data.examples import Example
from surefit.data.microbatches import Budget
from surefit.diagnoses import Diagnosis
from surefit.engines import ENGINES
from surefit.events import Emit, Note
from surefit.models.building import build_model
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.language import LanguageModel
from surefit.models.memory import fit
from surefit.models.proofs import probes, prove_fast_path
from surefit.objectives import OBJECTIVES, Objective, Setting
from surefit.training.preparing import Prepared


@dataclass(frozen=True)
class Assembled:
    config: Config  # with every `auto` resolved
    model: LanguageModel
    objective: Objective
    probes: list[Example]


def assemble(prepared: Prepared, emit: Emit) -> Assembled:
    config, architecture, corpus = prepared.config, prepared.architecture, prepared.corpus
    hardware = choose_hardware(config.train.device, config.train.precision, architecture.stored_dtype)
    _warn_of_waste(hardware, emit)
    model = build_model(config, architecture, prepared.vocabulary, hardware, emit)
    examples = probes(corpus.first_examples)
    prove_fast_path(model, examples, emit)
    chosen = fit(model, config.train, config.optimizer.name, corpus.longest + config.virtual_tokens)
    if chosen.recompute:
        if not model.base.supports_gradient_checkpointing:
            raise Diagnosis("bad-config", f"train.recompute is on, but {config.model.name} does not support it")
        # transformers 5.17 has only the second name, and later releases warn of it.
        enable = (
            getattr(model.base, "activation_checkpointing_enable", None) or model.base.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    train = config.train.with_values(
        device=hardware.device.type,
        precision=hardware.precision,
        micro_batch_tokens=chosen.micro_batch_tokens,
        recompute=chosen.recompute,
    )
    config = config.with_values(train=train, parallel=config.parallel.with_values(engine="single", processes=1))
    # An example that is long enough to rescale the rotary embedding goes alone, so that it rescales no other.
    tokens = min(chosen.micro_batch_tokens, architecture.rescales_beyond or chosen.micro_batch_tokens)
    budget = Budget(tokens, model.packed, config.virtual_tokens)
    engine = ENGINES[config.parallel.engine](hardware, emit)
    objective = OBJECTIVES[config.objective.type](Setting(config, model, engine, budget))
    trained = sum(parameter.numel() for parameter in model.trainable().values())
    emit(Note(f"model: {config.model.name}, {trained:,} of {model.base.num_parameters():,} parameters trained"))
    emit(
        Note(
            f"plan: {corpus.steps.total:,} steps on {hardware.device} in {hardware.precision}, "
            f"{'packed' if model.packed else 'padded'} micro-batches of {tokens:,} tokens"
            + (", activations recomputed" if chosen.recompute else "")
        )
    )
    if config.optimizer.warmup_steps > corpus.steps.total:
        emit(Note("the run ends before optimizer.warmup_steps does, so it never reaches optimizer.lr", warning=True))
    return Assembled(config, model, objective, examples)


def _warn_of_waste(hardware: Hardware, emit: Emit) -> None:
    if hardware.is_emulated:
        emit(Note(f"this processor emulates {hardware.precision}, several times slower than fp32", warning=True))
    if hardware.device.type == "cuda" and torch.cuda.device_count() > 1:
        emit(Note(f"only one of {torch.cuda.device_count()} GPUs is used: surefit trains in one process", warning=True))
