"""Checks a stage whose turn has not come, as far as that can be done with no weights in memory."""

import copy
from pathlib import Path

import torch

from surefit.checks.data import check_data
from surefit.checks.memory import check_memory
from surefit.checks.model import check_tokenizer
from surefit.config import Config, ModelConfig
from surefit.config.mistakes import STAND_IN
from surefit.events import Event
from surefit.events.gate import Gate
from surefit.events.pulse import pulse
from surefit.models.architecture import Architecture
from surefit.models.building import build_model, require_matches
from surefit.models.companions import reward_architecture
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.host import host_memory
from surefit.models.loading import load_base
from surefit.models.scattering import Scatter
from surefit.models.weightless import weightless_network
from surefit.objectives.rewards.functions import load_function
from surefit.objectives.rewards.judges import label_of
from surefit.planning.choosing import choose_layout
from surefit.planning.memory import Machine
from surefit.planning.shapes import Shapes
from surefit.training.finished import Finished
from surefit.training.folder import RunFolder
from surefit.training.job import Ahead
from surefit.training.migration import prepare_as_begun
from surefit.training.origin import pinned
from surefit.training.preparing import Prepared, further_models
from surefit.training.resuming import require_as_exported
from surefit.training.settling import load_of


def check_stage(config: Config, ahead: Ahead) -> Config:
    """Return the config with its formats known."""

    def emit(event: Event) -> None:
        """The stage says it all again when its turn comes."""

    pulse.enter("tokenizing")
    folder, gate = RunFolder(config.output), Gate(config.checks.warn, emit)
    prepared = prepare_as_begun(pinned(config, folder), folder, emit)
    check_data(prepared.corpus, prepared.vocabulary, gate)
    pulse.enter("loading")
    for reward in config.objective.judges:
        if reward.function:
            load_function(reward.function)
        elif reward.model and reward.model != STAND_IN:
            architecture = reward_architecture(Finished.find(reward.model, config.model.trust_remote_code))
            label_of(reward, architecture.config.id2label)
    if not ahead.is_next:
        check_tokenizer(prepared.config, prepared.vocabulary, gate)
        if not ahead.starts_from_stage:
            _check_weights(prepared.config.model, prepared.architecture, gate, config.checks.warn)
        _check_building(prepared, ahead.starts_from_stage, gate)
        require_as_exported(prepared.config)
        _check_fit(prepared, ahead.launched_ranks, gate)
    return prepared.config.with_values(model=prepared.config.model.with_values(revision=config.model.revision))


def _check_weights(model: ModelConfig, architecture: Architecture, gate: Gate, lenient: list[str]) -> None:
    """Weights on the Hub are not downloaded until their turn."""
    is_quantized = architecture.stored_quantization or architecture.is_dequantized
    if Path(model.name).is_dir() and model.init != "random" and not is_quantized:
        gate = Gate([*lenient, *["unused-weights"] * any("layer" in key for key in model.config)], gate.emit)
        meta = Hardware(torch.device("meta"), "fp32")
        load_base(model.with_values(quantize="none"), architecture, meta, meta.dtype, Scatter(), gate, new_head=True)


def _check_building(prepared: Prepared, starts_from_stage: bool, gate: Gate) -> None:
    config, architecture, vocabulary = prepared.config, prepared.architecture, copy.copy(prepared.vocabulary)
    if starts_from_stage:  # its model may come with the tokens that are new to the stand-in
        vocabulary.new_tokens, vocabulary.to_train, vocabulary.table_size = [], [], architecture.text.vocab_size
    network = weightless_network(architecture, config.model)
    host = Hardware(torch.device("cpu"), "fp32")
    model = build_model(config, architecture, vocabulary, host, Scatter(), gate, network=network)
    if not (starts_from_stage and config.adapter):  # an adapter that is continued brings its own layers
        require_matches("optimizer.lr_factors", config.optimizer.lr_factors, model.trainable())


def _check_fit(prepared: Prepared, launched_ranks: int | None, gate: Gate) -> None:
    """Models that earlier stages have yet to make are left out, so this is the least that the stage needs."""
    config, objective = prepared.config, prepared.config.objective
    if objective.judges:
        objective = objective.with_values(rewards=[each for each in objective.judges if each.model != STAND_IN])
    if objective.critic_model == STAND_IN:
        objective = objective.with_values(critic=None)
    hardware = choose_hardware(config.train.device, config.train.precision)
    train = config.train.with_values(device=hardware.device.type, precision=hardware.precision)
    config = config.with_values(objective=objective, train=train)
    machine, load = _machine(config, hardware, launched_ranks), load_of(prepared)
    shapes = Shapes.of_run(prepared.architecture, config, further_models(config))
    check_memory(shapes, choose_layout(shapes, config, load, machine), load, machine, gate)


def _machine(config: Config, hardware: Hardware, launched_ranks: int | None) -> Machine:
    parallel, kind = config.parallel, hardware.device.type
    if launched_ranks:  # a launcher does not say how many of its ranks share this machine
        return Machine(launched_ranks, 1, hardware.memory, host_memory())
    gpus = torch.cuda.device_count() if kind == "cuda" and not parallel.is_one_process else 1
    here = gpus if parallel.processes == "auto" else parallel.processes
    return Machine(here * parallel.machines, here, hardware.memory // (here if kind == "cpu" else 1), host_memory())
