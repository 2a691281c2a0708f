"""Loads the model, fits it to the hardware, and joins it to an engine and an objective."""

from dataclasses import dataclass
from pathlib import Path

import torch

from surefit.checkpoint.skeleton import ExportSkeleton
from surefit.checks.memory import check_memory
from surefit.checks.model import check_causal, check_weights
from surefit.checks.throughput import warn_of_idle_gpus
from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.core.reporter import Reporter
from surefit.core.world import ALONE, World
from surefit.data.examples import Example
from surefit.data.microbatches import Budget
from surefit.distributed.engine import Engine, Site
from surefit.distributed.layout_summary import describe_layout, loader_for
from surefit.distributed.oom_recovery import OOMRecovery
from surefit.kernels.dispatch import triton_kernels
from surefit.kernels.torch_compile import compiling
from surefit.memory_plan.auto import fit
from surefit.memory_plan.footprint import Footprint, cached_tokens, footprint
from surefit.memory_plan.generation import plan_sampling
from surefit.models.build import build_model, require_matches
from surefit.models.fastpath.proofs import probes, prove_compiled, prove_fast_path, prove_sharing
from surefit.models.hardware import Hardware
from surefit.models.host_memory import return_free_memory
from surefit.models.identity import Identity
from surefit.models.model import Model
from surefit.objectives import OBJECTIVES, Objective, Setting
from surefit.training.resolve import Settled, settle
from surefit.training.resolve_data import Prepared

NVIDIA_DRIVER = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class Assembled:
    config: Config  # with every `auto` resolved
    model: Model
    engine: Engine
    objective: Objective
    budget: Budget
    settled: Settled
    footprint: Footprint
    probes: list[Example]
    blank: ExportSkeleton


def assemble(prepared: Prepared, emit: Emit, world: World = ALONE, plain: bool = False) -> Assembled:
    architecture, corpus = prepared.architecture, prepared.corpus
    asks_for_fewer_layers = any("layer" in key for key in prepared.config.model.config)
    reporter = Reporter(prepared.config.checks.warn + ["unused-weights"] * asks_for_fewer_layers, emit)
    settled = settle(prepared, world)
    config, hardware, shapes, load, machine, others = settled
    if not config.parallel.is_one_process:
        emit(Note(describe_layout(config.parallel, world)))
    _warn_of_waste(prepared.config, hardware, world, reporter)
    warn_of_idle_gpus(config, corpus.steps, world.size, reporter)
    if getattr(architecture.text, "output_router_logits", False) and not config.objective.is_cross_entropy:
        reporter.warn(
            f"the router's balancing loss, which the model's config asks for, is left out under {config.objective.type}"
        )
    check_memory(shapes, config, load, machine, reporter)
    if config.trains_in_bf16 and prepared.config.train.weight_precision == "auto":
        emit(Note("weights in fp32 would not fit, so they are held in bf16, and updates are rounded stochastically"))
    loader = loader_for(config, world)
    model = build_model(config, architecture, prepared.vocabulary, hardware, loader, reporter, corpus)
    base_weights = Identity.of(config.model).weights
    world.require_same("the model's weights", {"their digest": base_weights}, "give every machine the same model")
    check_weights(model, corpus, loader, world, reporter)
    require_matches("optimizer.lr_factors", config.optimizer.lr_factors, model.trainable())
    trained = sum(parameter.numel() for parameter in model.trainable().values())
    emit(Note(f"model: {config.model.name}, {trained:,} of {model.base.num_parameters():,} parameters trained"))
    blank, examples = (
        ExportSkeleton.of(model.network, loader),
        probes(corpus.first_examples, architecture.text.pad_token_id if architecture.scores else None),
    )
    if not config.objective.uses_dropout:
        model.remove_dropout()  # now that the blank has the config as it was
    compiling.on = False
    triton_kernels.reset()
    with loader.runnable(model):
        check_causal(model, examples[0], world, reporter)
        if not plain:
            prove_fast_path(model, examples, world, emit, loader)
        if not (plain or config.objective.uses_dropout):
            prove_sharing(model, examples, world, emit, loader)
        config = _settle_compiling(config, model, plain, world)
    may_recompute, config = config.train.recompute == "auto", fit(shapes, config, load, machine, model.sliced)
    if config.train.recompute:
        model.recompute()
    tokens = int(config.train.micro_batch_tokens)
    # An example that is long enough to rescale the rotary embedding goes alone, so that it rescales no other.
    tokens = min(tokens, architecture.rescales_beyond or tokens)
    sampling = plan_sampling(shapes, config, load, machine, footprint(shapes, config, load, machine, model.sliced))
    cached = cached_tokens(shapes, config, load) * sampling.cache_share
    budget = Budget(tokens, model.packed, config.virtual_tokens, cached, model.shares)
    relief = OOMRecovery(model, budget, may_recompute, config.parallel.is_one_process, emit)
    engine = Engine(Site(config.parallel, world, hardware, loader, emit, relief))
    stops, steps = corpus.stop_tokens(), corpus.steps.total
    setting = Setting(
        config,
        model,
        engine,
        budget,
        reporter,
        prepared.vocabulary,
        stops,
        examples,
        others,
        steps,
        sampling.fits_replica,
    )
    objective = OBJECTIVES[config.objective.type](setting)
    return_free_memory()
    return Assembled(config, model, engine, objective, budget, settled, sampling.footprint, examples, blank)


def _settle_compiling(config: Config, model: Model, plain: bool, world: World) -> Config:
    """`auto` never compiles, since on a GPU Triton's kernels do the same without the wait."""
    if config.train.compile is True and not plain and (reason := prove_compiled(model, world)):
        hint = "it needs a C++ compiler, and Triton on a GPU; or set train.compile to false"
        raise Diagnosis("cannot-run", "the kernels cannot be compiled", saw=reason, help=hint)
    return config.with_values(train=config.train.with_values(compile=compiling.on))


def _warn_of_waste(config: Config, hardware: Hardware, world: World, reporter: Reporter) -> None:
    if hardware.is_emulated:
        reporter.warn(f"this device emulates {hardware.precision}, several times slower than train.precision=auto")
    if config.train.device == "auto" and hardware.device.type == "cpu" and NVIDIA_DRIVER.exists():
        reporter.warn(f"this machine has a GPU driver, but torch {torch.__version__} sees no GPU, so the CPU is used")
    if hardware.device.type == "cuda" and (gpus := torch.cuda.device_count()) > len(world.local_ranks):
        reporter.warn(f"only {len(world.local_ranks)} of this machine's {gpus} GPUs have a rank")
    if config.train.batch_size and config.train.batch_size < world.size:
        text = f"a step has {config.train.batch_size} examples for {world.size} ranks, so some only fill in"
        reporter.warn(f"{text}; raise train.batch_size")
