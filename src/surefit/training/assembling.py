"""Loads the model, fits it to the hardware, and joins it to an engine and an objective."""

from dataclasses import dataclass

import torch

from surefit.checkpoints.blank import Blank
from surefit.config import Config, ParallelConfig
from surefit.data.examples import Example
from surefit.data.microbatches import Budget
from surefit.diagnoses import Diagnosis
from surefit.engines import Engine, Site
from surefit.engines.choosing import choose_layout, describe_layout, scatter_for, shares_of
from surefit.events import Emit, Note
from surefit.models.building import build_model
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.language import LanguageModel
from surefit.models.loading import weights_digest
from surefit.models.memory import fit
from surefit.models.proofs import probes, prove_fast_path
from surefit.objectives import OBJECTIVES, Objective, Setting
from surefit.ranks.world import ALONE, World
from surefit.training.preparing import Prepared


@dataclass(frozen=True)
class Assembled:
    config: Config  # with every `auto` resolved
    model: LanguageModel
    engine: Engine
    objective: Objective
    probes: list[Example]
    blank: Blank
    base_weights: str  # their digest


def assemble(prepared: Prepared, emit: Emit, world: World = ALONE, plain: bool = False) -> Assembled:
    architecture, corpus = prepared.architecture, prepared.corpus
    hardware, memory, layout = settle(prepared, world)
    config = prepared.config.with_values(parallel=layout)
    if layout.engine != "single":
        emit(Note(describe_layout(layout, world)))
    _warn_of_waste(config, hardware, world, emit)
    site = Site(layout, world, hardware, scatter_for(config, world), emit)
    model = build_model(config, architecture, prepared.vocabulary, hardware, site.scatter, emit)
    base_weights = weights_digest(config.model)
    world.require_same("the model's weights", {"their digest": base_weights}, "give every machine the same model")
    blank, examples = Blank.of(model.network, site.scatter), probes(corpus.first_examples)
    if not plain:
        with site.scatter.runnable(model):
            prove_fast_path(model, examples, world, emit)
    shares = shares_of(site.parallel, world.size, hardware.device.type == "cuda")
    chosen = fit(model, config, corpus.longest + config.virtual_tokens, memory, shares)
    if chosen.recompute:
        _recompute(model, config)
    train = config.train.with_values(
        device=hardware.device.type,
        precision=hardware.precision,
        micro_batch_tokens=chosen.micro_batch_tokens,
        recompute=chosen.recompute,
    )
    config = config.with_values(train=train)
    # An example that is long enough to rescale the rotary embedding goes alone, so that it rescales no other.
    tokens = min(chosen.micro_batch_tokens, architecture.rescales_beyond or chosen.micro_batch_tokens)
    trained = sum(parameter.numel() for parameter in model.trainable().values())
    emit(Note(f"model: {config.model.name}, {trained:,} of {model.base.num_parameters():,} parameters trained"))
    engine, budget = Engine(site), Budget(tokens, model.packed, config.virtual_tokens)
    objective = OBJECTIVES[config.objective.type](Setting(config, model, engine, budget))
    emit(
        Note(
            f"plan: {corpus.steps.total:,} steps on {hardware.device.type} in {hardware.precision}, "
            f"{'packed' if model.packed else 'padded'} micro-batches of {tokens:,} tokens"
            + (", activations recomputed" if chosen.recompute else "")
        )
    )
    if config.optimizer.warmup_steps > corpus.steps.total:
        emit(Note("the run ends before optimizer.warmup_steps does, so it never reaches optimizer.lr", warning=True))
    return Assembled(config, model, engine, objective, examples, blank, base_weights)


def settle(prepared: Prepared, world: World) -> tuple[Hardware, int, ParallelConfig]:
    """The hardware, the memory that every rank can count on, and the layout."""
    config, architecture = prepared.config, prepared.architecture
    hardware = choose_hardware(config.train.device, config.train.precision, architecture.stored_dtype)
    facts = {"train.device": hardware.device.type, "train.precision": hardware.precision}
    world.require_same("what their hardware suits", facts, "set that key to a value that suits them all")
    sharing = len(world.neighbours) if hardware.device.type == "cpu" else 1
    memory = min(world.gather("comparing memory", hardware.memory // sharing))
    return hardware, memory, choose_layout(config, architecture, hardware, memory, world)


def _recompute(model: LanguageModel, config: Config) -> None:
    if not model.base.supports_gradient_checkpointing:
        raise Diagnosis("bad-config", f"train.recompute is on, but {config.model.name} does not support it")
    # transformers 5.17 has only the second name, and later releases warn of it.
    enable = getattr(model.base, "activation_checkpointing_enable", None) or model.base.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def _warn_of_waste(config: Config, hardware: Hardware, world: World, emit: Emit) -> None:
    if hardware.is_emulated:
        emit(Note(f"this processor emulates {hardware.precision}, several times slower than fp32", warning=True))
    if hardware.device.type == "cuda" and (gpus := torch.cuda.device_count()) > len(world.neighbours):
        emit(Note(f"only {len(world.neighbours)} of this machine's {gpus} GPUs have a rank", warning=True))
    if config.train.batch_size and config.train.batch_size < world.size:
        text = f"a step has {config.train.batch_size} examples for {world.size} ranks, so some only fill in"
        emit(Note(f"{text}; raise train.batch_size", warning=True))
