"""Every config key, with its type and default. docs/config.md says what each does."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    Tag,
    ValidationError,
    field_serializer,
    model_validator,
)

from surefit.config.data import DataConfig
from surefit.config.intervals import Cadence
from surefit.config.objectives import AnyObjectiveConfig, SFTConfig
from surefit.config.optimizer import OptimizerConfig
from surefit.config.saved_config import is_record, without_defaults, without_passed_over
from surefit.config.sections import (
    Auto,
    Conflicts,
    Count,
    Fraction,
    Key,
    Location,
    Name,
    Names,
    NotNegative,
    Number,
    Patterns,
    Positive,
    Section,
    Whole,
    as_list,
    as_pattern,
    by_type,
)
from surefit.core.codes import codes
from surefit.core.diagnoses import nearest

MOST_PROCESSES = 64
DEFAULT_BATCH_SIZE = 16
RANDOM_SETTING = re.compile(r"dropout|pdrop$|layerdrop$|jitter")  # of a model's config
HUB_ID = r"\w[\w.-]*(/[\w.-]+)?"


class ModelConfig(Section):
    name: Location
    quantize: Literal["none", "int8", "nf4"] = "none"
    int8_threshold: NotNegative = 6.0
    revision: Name | None = None
    tokenizer: Location | None = None
    trust_remote_code: bool = False
    special_tokens: dict[Literal["bos_token", "eos_token", "pad_token", "unk_token"], Name] = {}
    added_tokens: Names = []
    ordinary_tokens: Names = []
    config: dict[str, Any] = {}
    init: Literal["pretrained", "random"] = "pretrained"
    trainable: Patterns = []
    frozen: Patterns = []

    def trains(self, names: Iterable[str]) -> bool:
        """Of a weight that has these names, as a tied one has two."""

        def named(patterns: list[str]) -> bool:
            return any(re.search(pattern, name) for name in names for pattern in patterns)

        return (not self.trainable or named(self.trainable)) and not named(self.frozen)

    def idle_keys(self) -> Conflicts:
        if self._given("int8_threshold") and self.quantize != "int8":
            yield "int8_threshold", "int8_threshold has no effect unless quantize is int8"


def is_pattern(target: str) -> bool:
    """A layer's name has none of these."""
    return bool(re.search(r"[*+?\[(|\\^$]", target))


def is_target(target: str, name: str) -> bool:
    return bool(re.fullmatch(target, name)) if is_pattern(target) else f".{name}".endswith(f".{target}")


Targets = Annotated[Names, Field(min_length=1), AfterValidator(lambda names: list(map(as_pattern, names)))]


class LoraAdapter(Section):
    type: Literal["lora"] = "lora"
    rank: Count = 16
    alpha: Positive = 32
    dropout: Fraction = 0.0
    targets: Literal["all-linear", "peft-default"] | Targets = "all-linear"
    layers: Annotated[list[Annotated[Whole, Field(ge=0)]], BeforeValidator(as_list)] = []
    rslora: bool = False
    dora: bool = False
    modules_to_save: Names = []
    init_from: Location | None = None


class PromptAdapter(Section):
    type: Literal["prompt"] = "prompt"
    virtual_tokens: Count = 20
    init_text: Name | None = None
    init_from: Location | None = None

    def conflicts(self) -> Conflicts:
        if self.init_text and self.init_from:
            yield "init_text", "give init_text or init_from, not both"


Adapter = Annotated[
    Annotated[LoraAdapter, Tag("lora")] | Annotated[PromptAdapter, Tag("prompt")], by_type("lora", "prompt")
]


# Pairs of keys that say one thing in two ways. An override of one replaces the other.
ALTERNATIVES = [
    ("train", "epochs", "steps"),
    ("train", "batch_size", "batch_tokens"),
    ("data", "eval", "eval_share"),
    ("data", "prompt", "chat_template"),
]


def replaced_by(section: str, new: dict[str, Any], old: dict[str, Any]) -> set[str]:
    """Returns the keys of a section that give way when `new` values are laid over the `old` ones."""
    pairs = [pair for home, *pair in ALTERNATIVES if home == section]
    if not isinstance((old | new).get("prompt"), dict | Section):  # a prompt that is text goes with a template
        pairs = [pair for pair in pairs if "prompt" not in pair]
    return {other for pair in pairs for one, other in (pair, pair[::-1]) if new.get(one) is not None} - new.keys()


class TrainConfig(Section):
    epochs: Positive | None = None  # 1 unless steps is given
    steps: Count | None = None
    batch_size: Count | None = None  # 16 unless batch_tokens is given
    batch_tokens: Count | None = None
    micro_batch_tokens: Auto | Count = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    weight_precision: Literal["auto", "fp32", "bf16"] = "auto"
    recompute: Auto | bool = "auto"
    compile: Auto | bool = "auto"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    eval_every: Cadence | None = None
    save_every: Cadence | None = None
    keep_checkpoints: Count = 3
    keep_best: Auto | bool = "auto"
    patience: Count | None = None
    sample_prompts: Names = []

    def conflicts(self) -> Conflicts:
        for section, one, other in ALTERNATIVES:
            if section == "train" and getattr(self, one) and getattr(self, other):
                yield other, f"give {one} or {other}, not both"
        if self.patience and not self.eval_every:
            yield "patience", "patience counts evaluations, so it needs eval_every"
        if self.weight_precision == "bf16" and self.precision not in ("auto", "bf16"):
            yield "weight_precision", f"weights in bf16 need precision bf16, and it is {self.precision}"


# Keys that one engine alone reads. An override that names another engine replaces them too.
ENGINES_KEYS = {"zero_stage": "deepspeed", "zero_options": "deepspeed", "shard_across": "fsdp"}
# What DeepSpeed's zero_optimization takes that changes speed and memory alone.
ZeroOption = Literal[
    "allgather_bucket_size",
    "allgather_partitions",
    "contiguous_gradients",
    "overlap_comm",
    "pin_memory",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_model_persistence_threshold",
    "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size",
    "sub_group_size",
    "use_multi_rank_bucket_allreduce",
]
ZERO_OPTIONS: tuple[str, ...] = get_args(ZeroOption)
# The stages that read an option, unless all do, in DeepSpeed 0.20's `_configure_zero_optimizer`.
ZERO_READERS: dict[str, tuple[int, ...]] = {
    **{name: (3,) for name in ZERO_OPTIONS if name.startswith(("stage3_", "sub_group"))},
    **dict.fromkeys(("allgather_bucket_size", "round_robin_gradients", "use_multi_rank_bucket_allreduce"), (1, 2)),
    "allgather_partitions": (),
}


def _elements(value: Any) -> Any:
    """YAML reads 5e8 as text."""
    return int(float(value)) if isinstance(value, str) and re.fullmatch(r"[\d.]+([eE]\+?\d\d?)?", value) else value


Elements = Annotated[Whole, BeforeValidator(_elements), Field(ge=0)]


class ParallelConfig(Section):
    engine: Literal["auto", "single", "ddp", "fsdp", "deepspeed"] = "auto"
    processes: Auto | Annotated[Count, Field(le=MOST_PROCESSES)] = "auto"
    zero_stage: Annotated[Whole, Field(ge=1, le=3)] = 3
    offload: Literal["none", "optimizer", "all"] = "none"
    zero_options: dict[ZeroOption, Elements | StrictBool] = {}
    shard_across: Count | None = None
    machines: Count = 1
    machine_rank: Annotated[Whole, Field(ge=0)] | None = None
    rendezvous: Name | None = None
    deepspeed_config: Location | None = None
    accelerate_config: Location | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_stage_selects_deepspeed(cls, values: Any) -> Any:
        """The engine is written out, so that a dump, which always has a zero_stage, means the same."""
        if isinstance(values, dict) and values.get("zero_stage") is not None and values.get("engine") in (None, "auto"):
            return values | {"engine": "deepspeed"}
        return values

    def idle_keys(self) -> Conflicts:
        for name in self.zero_options if self.named_engine == "deepspeed" else ():
            if self.zero_stage not in ZERO_READERS.get(name, (1, 2, 3)):
                yield f"zero_options.{name}", f"ZeRO-{self.zero_stage} does not read zero_options.{name}"
            elif name == "pin_memory" and self.offload == "none":
                yield f"zero_options.{name}", "zero_options.pin_memory has no effect without offload"

    def conflicts(self) -> Conflicts:
        if self.rendezvous and not (self.address and 0 < self.address[1] < 1 << 16):
            yield "rendezvous", f"rendezvous should be HOST:PORT, as 10.0.0.1:29500, but is {self.rendezvous!r}"
        if (self.machine_rank or 0) >= self.machines:
            yield "machine_rank", f"machine_rank counts from 0, and machines is {self.machines}"

    @property
    def address(self) -> tuple[str, int] | None:
        found = re.fullmatch(r"\[?([\w.:%-]+?)\]?:([0-9]{1,5})", self.rendezvous or "")
        return (found[1], int(found[2])) if found else None

    @property
    def named_engine(self) -> str:
        """`auto` only if no key that belongs to one engine is set."""
        if self.engine != "auto":
            return self.engine
        if self.zero_options or self.offload == "optimizer":
            return "deepspeed"
        return "fsdp" if self.offload == "all" or self.shard_across else "auto"


ONE_PROCESS = ParallelConfig(engine="single")


class WatchdogConfig(Section):
    enabled: bool = True
    stall_seconds: Auto | Annotated[Number, Field(ge=2)] = "auto"
    restarts: Annotated[Whole, Field(ge=0)] = 0

    def conflicts(self) -> Conflicts:
        if not self.enabled and (self.stall_seconds != "auto" or self.restarts):
            yield "enabled", "stall_seconds and restarts have no effect while enabled is false"


class ChecksConfig(Section):
    warn: Names = []
    rehearsal: bool = True

    def conflicts(self) -> Conflicts:
        for code in self.warn:
            if code not in codes():
                match = nearest(code, codes())
                yield "warn", f"there is no code {code}" + (f"; did you mean {match}?" if match else "")
            elif not codes()[code].can_warn:
                yield "warn", f"{code} cannot be a warning, since no run can go on past it"


class WandbConfig(Section):
    project: Name = "surefit"
    entity: Name | None = None
    name: Name | None = None
    id: Name | None = None
    mode: Literal["online", "offline"] | None = None


class MlflowConfig(Section):
    uri: Name | None = None
    experiment: Name = "surefit"
    name: Name | None = None


def _switched(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class TrackConfig(Section):
    tensorboard: bool = False
    wandb: Annotated[WandbConfig | None, BeforeValidator(_switched)] = None
    mlflow: Annotated[MlflowConfig | None, BeforeValidator(_switched)] = None


class Config(Section):
    model: ModelConfig
    adapter: Adapter | None = None
    data: DataConfig
    objective: AnyObjectiveConfig = SFTConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    watchdog: WatchdogConfig = WatchdogConfig()
    checks: ChecksConfig = ChecksConfig()
    track: TrackConfig = TrackConfig()
    output: Location

    @model_validator(mode="before")
    @classmethod
    def _read_record(cls, values: Any) -> Any:
        return cls.asked_in(values) if is_record(values) else values

    @field_serializer("objective", mode="wrap")
    def _custom_keys_as_given(self, objective: Any, dump: Any, info: Any) -> Any:
        """The defaults of a user's objective live in its file, and reading a stored config does not import that."""
        return objective.model_dump(mode=info.mode, exclude_unset=True) if objective.is_custom else dump(objective)

    @classmethod
    def asked_in(cls, record: dict[str, Any]) -> dict[str, Any]:
        """Returns a run's record of its config, less the keys that are there only because it lists them all."""
        values = without_defaults(record)
        if is_record(values):  # it was edited to hold both Adam's keys and SGD's, which validation will refuse
            return values
        try:
            config = cls.model_validate(values, context="conflicts later")
        except ValidationError:  # raised again when the caller validates
            return values
        return without_passed_over(values, (key for key, _ in config.all_idle_keys()))

    def all_idle_keys(self) -> Iterator[tuple[Key, str]]:
        for name, section in self:
            if isinstance(section, Section):
                yield from (((name, *key.split(".")), reason) for key, reason in section.idle_keys())
        yield from ((tuple(key.split(".")), reason) for key, reason in self.idle_keys())

    def idle_keys(self) -> Conflicts:
        if isinstance(self.adapter, LoraAdapter) and self.adapter.dropout and not self.objective.uses_dropout:
            why = "all dropout is off, since it would add noise to every comparison"
            yield "adapter.dropout", f"adapter.dropout has no effect under {self.objective.name}, where {why}"
        for key, value in self.model.config.items():
            is_dropout = RANDOM_SETTING.search(key) and not self.objective.uses_dropout
            if value and (is_dropout or (key == "output_router_logits" and not self.objective.is_cross_entropy)):
                yield f"model.config.{key}", f"model.config.{key} has no effect under {self.objective.name}"

    def conflicts(self) -> Conflicts:
        if self.model.quantize != "none" and self.adapter is None:
            yield "model.quantize", "quantized weights are frozen, so model.quantize needs an adapter"
        model = self.model
        for key, asks in (("init", model.init == "random"), ("trainable", model.trainable), ("frozen", model.frozen)):
            if self.adapter and asks:
                yield f"model.{key}", f"model.{key} is for training in full; under an adapter every weight is frozen"
        if self.adapter and self.train.weight_precision == "bf16":
            yield "train.weight_precision", "train.weight_precision is for training in full; an adapter stays in fp32"
        if self.data.stream and not self.train.steps:
            yield "data.stream", "a stream has no known length, so data.stream needs train.steps"
        for key in ("eval_every", "keep_best"):
            if getattr(self.train, key) not in (None, False, "auto") and not (self.data.eval or self.data.eval_share):
                yield f"train.{key}", f"train.{key} needs data.eval or data.eval_share"
        objective, sources = self.objective, self.data.sources
        for format in {self.data.format, *(source.format for source in sources)} - {None, "auto", *objective.formats}:
            reads = " or ".join(objective.formats)
            yield "data.format", f"objective {objective.name} reads {reads} rows, and the format is {format}"
        yield from objective.conflicts_with(self.train)

    def as_given(self) -> dict[str, Any]:
        """Only the keys that were set, so that reading them again tells them from defaults."""
        values = self.model_dump(exclude_unset=True)
        for name, section in (("adapter", self.adapter), ("objective", self.objective)):
            if section and name in values:
                values[name]["type"] = section.type
        return values

    @property
    def lenient_codes(self) -> list[str]:
        """These diagnoses only warn. A config that asks for fewer layers leaves weights unused on purpose."""
        return self.checks.warn + ["unused-weights"] * any("layer" in key for key in self.model.config)

    @property
    def rate(self) -> float:
        """`optimizer.lr`, with `auto` resolved."""
        method = self.adapter.type if self.adapter else "full"
        if self.optimizer.lr != "auto":
            return self.optimizer.lr
        return self.optimizer.auto_rate(self.objective.rates[method], method)

    @property
    def trains_in_bf16(self) -> bool:
        """Whether the weights that learn are held in bf16. A critic's adapter is not, even if its policy is."""
        return self.train.weight_precision == "bf16" and not self.adapter
