"""Checks a stage whose turn has not come, as far as that can be done with no weights in memory."""

import copy
from pathlib import Path

import torch

from surefit.checks.data import check_data
from surefit.checks.memory import check_memory
from surefit.checks.model import check_tokenizer
from surefit.config import Config, ModelConfig
from surefit.config.errors import STAND_IN
from surefit.core.events import Event
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.memory_plan.auto import choose_layout
from surefit.memory_plan.footprint import Machine
from surefit.memory_plan.shapes import ModelShapes
from surefit.models.architecture import Architecture
from surefit.models.build import build_model, require_matches
from surefit.models.companion_configs import reward_architecture
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.host_memory import host_memory
from surefit.models.load import load_base
from surefit.models.meta_model import weightless_network
from surefit.models.sharded_loading import ShardedLoader
from surefit.objectives.rl.rewards.functions import load_function
from surefit.objectives.rl.rewards.reward_models import label_of
from surefit.training.job import StageLookahead
from surefit.training.migration import prepare_as_begun
from surefit.training.provenance import pinned
from surefit.training.resolve import workload_of
from surefit.training.resolve_data import Prepared, further_models
from surefit.training.resume import require_as_exported
from surefit.training.run_folder import RunFolder
from surefit.training.trained_model import TrainedModel


def check_stage(config: Config, ahead: StageLookahead) -> Config:
    """Return the config with its formats known."""

    def emit(event: Event) -> None:
        """The stage says it all again when its turn comes."""

    liveness.enter("tokenizing")
    folder, reporter = RunFolder(config.output), Reporter(config.checks.warn, emit)
    prepared = prepare_as_begun(pinned(config, folder), folder, emit)
    check_data(prepared.corpus, prepared.vocabulary, reporter)
    liveness.enter("loading")
    for reward in config.objective.judges:
        if reward.function:
            load_function(reward.function)
        elif reward.model and reward.model != STAND_IN:
            architecture = reward_architecture(TrainedModel.find(reward.model, config.model.trust_remote_code))
            label_of(reward, architecture.config.id2label)
    if not ahead.is_next:
        check_tokenizer(prepared.config, prepared.vocabulary, reporter)
        if not ahead.starts_from_stage:
            _check_weights(prepared.config.model, prepared.architecture, reporter, config.checks.warn)
        _check_building(prepared, ahead.starts_from_stage, reporter)
        require_as_exported(prepared.config)
        _check_fit(prepared, ahead.launched_ranks, reporter)
    return prepared.config.with_values(model=prepared.config.model.with_values(revision=config.model.revision))


def _check_weights(model: ModelConfig, architecture: Architecture, reporter: Reporter, lenient: list[str]) -> None:
    """Weights on the Hub are not downloaded until their turn."""
    is_quantized = architecture.stored_quantization or architecture.is_dequantized
    if Path(model.name).is_dir() and model.init != "random" and not is_quantized:
        reporter = Reporter(
            [*lenient, *["unused-weights"] * any("layer" in key for key in model.config)], reporter.emit
        )
        meta = Hardware(torch.device("meta"), "fp32")
        load_base(
            model.with_values(quantize="none"), architecture, meta, meta.dtype, ShardedLoader(), reporter, new_head=True
        )


def _check_building(prepared: Prepared, starts_from_stage: bool, reporter: Reporter) -> None:
    config, architecture, vocabulary = prepared.config, prepared.architecture, copy.copy(prepared.vocabulary)
    if starts_from_stage:  # its model may come with the tokens that are new to the stand-in
        vocabulary.new_tokens, vocabulary.to_train, vocabulary.table_size = [], [], architecture.text.vocab_size
    network = weightless_network(architecture, config.model)
    host = Hardware(torch.device("cpu"), "fp32")
    model = build_model(config, architecture, vocabulary, host, ShardedLoader(), reporter, network=network)
    if not (starts_from_stage and config.adapter):  # an adapter that is continued brings its own layers
        require_matches("optimizer.lr_factors", config.optimizer.lr_factors, model.trainable())


def _check_fit(prepared: Prepared, launched_ranks: int | None, reporter: Reporter) -> None:
    """Models that earlier stages have yet to make are left out, so this is the least that the stage needs."""
    config, objective = prepared.config, prepared.config.objective
    if objective.judges:
        objective = objective.with_values(rewards=[each for each in objective.judges if each.model != STAND_IN])
    if objective.critic_model == STAND_IN:
        objective = objective.with_values(critic=None)
    hardware = choose_hardware(config.train.device, config.train.precision)
    train = config.train.with_values(device=hardware.device.type, precision=hardware.precision)
    config = config.with_values(objective=objective, train=train)
    machine, load = _machine(config, hardware, launched_ranks), workload_of(prepared)
    shapes = ModelShapes.of_run(prepared.architecture, config, further_models(config))
    check_memory(shapes, choose_layout(shapes, config, load, machine), load, machine, reporter)


def _machine(config: Config, hardware: Hardware, launched_ranks: int | None) -> Machine:
    parallel, kind = config.parallel, hardware.device.type
    if launched_ranks:  # a launcher does not say how many of its ranks share this machine
        return Machine(launched_ranks, 1, hardware.memory, host_memory())
    gpus = torch.cuda.device_count() if kind == "cuda" and not parallel.is_one_process else 1
    here = gpus if parallel.processes == "auto" else parallel.processes
    return Machine(here * parallel.machines, here, hardware.memory // (here if kind == "cpu" else 1), host_memory())
