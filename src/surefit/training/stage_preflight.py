"""Checks a later stage before the first one trains, as far as that can be done without loading weights."""

import copy
from pathlib import Path

import torch

from surefit.checks.data import check_data
from surefit.checks.model import check_tokenizer
from surefit.config import Config, ModelConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.data.tokenization.vocabulary import Vocabulary
from surefit.memory_plan.auto import choose_layout
from surefit.memory_plan.footprint import Machine, Workload
from surefit.memory_plan.plan import check_memory, plan_memory
from surefit.memory_plan.shapes import ModelShapes
from surefit.models.architecture import Architecture
from surefit.models.build import build_model, require_matches
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.host_memory import host_memory
from surefit.models.load import load_base
from surefit.models.saved_model import weightless_network
from surefit.models.sharded_loading import ShardedLoader
from surefit.objectives import objective_class
from surefit.objectives.custom import custom_errors_explained
from surefit.training.job import StageLookahead
from surefit.training.provenance import with_pinned_revision
from surefit.training.resolve import on_hardware
from surefit.training.resolve_data import companions_of, resolve_data
from surefit.training.resume import require_intact_start
from surefit.training.run_folder import RunFolder


def check_stage(config: Config, ahead: StageLookahead) -> Config:
    """Return the config with its formats resolved. It reports nothing, since the stage does when its turn comes."""
    liveness.enter("tokenizing")
    folder, revision = RunFolder(config.output), config.model.revision
    reporter = Reporter(config.warning_codes, lambda _: None)
    with custom_errors_explained(config.objective):
        config, architecture, corpus = resolve_data(with_pinned_revision(config, folder), reporter.emit, folder)
    if config.objective.is_custom and config.objective.trains_score_head:
        message = f"{config.objective.type} trains a score head, which later stages would take for a language model"
        raise Diagnosis("bad-config", message, help="train it as a run of its own, and name that run in the stages")
    check_data(corpus, corpus.vocabulary, reporter)
    liveness.enter("loading")
    companions = companions_of(config)
    objective_class(config.objective).check_before_loading(config, companions)
    if not ahead.is_next:
        check_tokenizer(config, corpus.vocabulary, reporter)
        if not ahead.starts_from_stage:
            _check_weights(config.model, architecture, reporter)
        _check_building(config, architecture, copy.copy(corpus.vocabulary), ahead.starts_from_stage, reporter)
        require_intact_start(config)
        # Models that earlier stages have yet to make are left out, so this is the least that the stage needs.
        hardware = choose_hardware(config.train.device, config.train.precision)
        placed, machine = on_hardware(config, hardware), _machine(config, hardware, ahead.launched_ranks)
        shapes = ModelShapes.of_run(architecture, placed, companions)
        workload = Workload.of(placed, architecture, corpus)
        placed = choose_layout(shapes, placed, workload, machine)
        check_memory(plan_memory(shapes, placed, workload, machine), placed, reporter)
    return config.with_values(model=config.model.with_values(revision=revision))


def _check_weights(model: ModelConfig, architecture: Architecture, reporter: Reporter) -> None:
    """Only local weights are checked. Those on the Hub are not downloaded until their stage begins."""
    is_quantized = architecture.stored_quantization or architecture.is_dequantized
    if Path(model.name).is_dir() and model.init != "random" and not is_quantized:
        meta, whole = Hardware(torch.device("meta"), "fp32"), model.with_values(quantize="none")
        load_base(whole, architecture, meta, meta.dtype, ShardedLoader(), reporter, new_head=True)


def _check_building(
    config: Config, architecture: Architecture, vocabulary: Vocabulary, starts_from_stage: bool, reporter: Reporter
) -> None:
    if starts_from_stage:  # the earlier stage's model may already have the tokens that its stand-in lacks
        vocabulary.new_tokens, vocabulary.trainable_tokens, vocabulary.table_size = [], [], architecture.text.vocab_size
    network, host = weightless_network(architecture, config.model), Hardware(torch.device("cpu"), "fp32")
    model = build_model(config, architecture, vocabulary, host, ShardedLoader(), reporter, network=network)
    if not (starts_from_stage and config.adapter):  # an adapter that is continued brings its own layers
        require_matches("optimizer.lr_factors", config.optimizer.lr_factors, model.trainable())


def _machine(config: Config, hardware: Hardware, launched_ranks: int | None) -> Machine:
    parallel, kind = config.parallel, hardware.device.type
    if launched_ranks:  # a launcher does not say how many of its ranks share this machine
        return Machine(launched_ranks, 1, hardware.memory, host_memory())
    gpus = torch.cuda.device_count() if kind == "cuda" and parallel.engine != "single" else 1
    here = gpus if parallel.processes == "auto" else parallel.processes
    return Machine(here * parallel.machines, here, hardware.memory // (here if kind == "cpu" else 1), host_memory())
