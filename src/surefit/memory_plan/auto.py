"""Resolves `auto` for the engine, the weights' precision, recomputation and the micro-batch, by the memory plan.

It goes by the size of the memory, so that a resumed run cuts its steps alike. Only what other processes hold of a GPU
is taken off.
"""

from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.distributed.engines.specs import ENGINES, engine_spec, unfit, why_weights_cannot_split
from surefit.memory_plan.footprint import Machine, Workload, footprint
from surefit.memory_plan.shapes import ModelShapes

# Beyond these, a larger micro-batch is no faster. On a CPU it is slower: activations fall out of the cache.
ENOUGH_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 16384}
# But each micro-batch casts the weights that are trained, and adds up their gradients.
ENOUGH_TO_REPAY_CASTS = 2048
# Down to this, fewer tokens at a time are cheaper than computing every layer twice.
WORTH_RECOMPUTING_BELOW = {"cpu": 256, "mps": 512, "cuda": 2048}
FEWEST_TOKENS = 128
AIM = 0.85  # of the memory, which leaves room for the plan's error


def choose_layout(shapes: ModelShapes, config: Config, load: Workload, machine: Machine) -> Config:
    return choose_weight_precision(shapes, choose_engine(shapes, config, load, machine), load, machine)


def choose_weight_precision(shapes: ModelShapes, config: Config, load: Workload, machine: Machine) -> Config:
    """Rounding to bf16 adds noise, so it is chosen only where even the leanest cut does not fit in fp32."""
    train = config.train
    if train.weight_precision == "bf16" and train.precision != "bf16":
        message = f"train.weight_precision is bf16, and this device has no bf16, so it computes in {train.precision}"
        raise Diagnosis("bad-config", message, help="set train.weight_precision to auto")
    if train.weight_precision != "auto":
        return config
    wide, narrow = (config.with_values(train=train.with_values(weight_precision=each)) for each in ("fp32", "bf16"))
    if config.adapter or train.precision != "bf16" or not engine_spec(config.parallel).is_one_process:
        return wide
    return (
        wide if footprint(shapes, fit(shapes, wide, load, machine), load, machine).utilization(machine) <= 1 else narrow
    )


def choose_engine(shapes: ModelShapes, config: Config, load: Workload, machine: Machine) -> Config:
    def on(engine: str) -> Config:
        return config.with_values(parallel=config.parallel.with_values(engine=engine, processes=machine.local_ranks))

    engine = config.parallel.named_engine
    if engine == "auto" and machine.ranks == 1:
        return on("single")
    if engine == "auto":
        whole = footprint(shapes, fit(shapes, on("ddp"), load, machine), load, machine)
        return on("ddp" if whole.utilization(machine) <= AIM or obstacle(shapes, on("fsdp")) else "fsdp")
    if found := obstacle(shapes, on(engine)):
        raise unfit(f"{ENGINES[engine].name} cannot shard {found[0]}", f"{found[1]}; DDP can train it")
    return on(engine)


def fit(shapes: ModelShapes, config: Config, load: Workload, machine: Machine, sliced: bool = True) -> Config:
    """The fastest cut that fits, or else the leanest. Keys that are set are kept."""
    train = config.train
    if train.recompute is True and not shapes.can_recompute:
        raise Diagnosis("bad-config", f"train.recompute is on, but {config.model.name} does not support it")
    most = ENOUGH_TOKENS[train.device]
    if not config.adapter and train.precision != "fp32":
        most = max(most, ENOUGH_TO_REPAY_CASTS)
    budgets = [most >> n for n in range((most // FEWEST_TOKENS).bit_length())]
    budgets = budgets if train.micro_batch_tokens == "auto" else [train.micro_batch_tokens]
    if train.recompute != "auto" or not shapes.can_recompute:
        choices = [(train.recompute is True, tokens) for tokens in budgets]
    else:
        # Stacked experts, gathered for a block, stay in its saved tensors, and would add up to the whole model.
        keeps_experts = engine_spec(config.parallel).shards_weights and machine.ranks > 1 and shapes.has_stacked_experts
        plain = budgets[:1] + [tokens for tokens in budgets[1:] if tokens >= WORTH_RECOMPUTING_BELOW[train.device]]
        choices = [(False, tokens) for tokens in plain if not keeps_experts] + [(True, tokens) for tokens in budgets]
    options = [config.with_values(train=train.with_values(recompute=r, micro_batch_tokens=t)) for r, t in choices]

    def utilization(option: Config) -> float:
        return footprint(shapes, option, load, machine, sliced).utilization(machine)

    # Where even the leanest is past the aim, a smaller cut is taken only for what it really saves.
    enough = max(AIM, utilization(options[-1]) * 1.02)
    return next(option for option in options if utilization(option) <= enough)


def obstacle(shapes: ModelShapes, config: Config) -> tuple[str, str] | None:
    """What keeps this engine from this model, and the way round. Under sharding, all ranks must run the same layers."""
    if config.parallel.engine in ("single", "ddp"):
        return None
    for key, value in shapes.architecture.text.to_dict().items():
        if key.endswith("layerdrop") and value:
            return f"a model that skips layers at random ({key} is {value})", f"set model.config.{key} to 0"
    if name := shapes.separate_experts:
        return f"{name}, whose experts are separate layers that run only on some ranks", "set parallel.engine to ddp"
    quantization = shapes.architecture.stored_quantization or config.model.quantize
    return why_weights_cannot_split(config, quantization) if engine_spec(config.parallel).shards_weights else None
