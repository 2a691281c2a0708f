"""Every config key, with its type and default. docs/config.md says what each does."""

import os
import re
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag, model_validator

from surefit.config.objectives import ObjectiveConfig, SftObjective
from surefit.config.sections import (
    Auto,
    Conflicts,
    Count,
    Fraction,
    Location,
    Name,
    Names,
    NotNegative,
    Number,
    Positive,
    Section,
    Whole,
    as_list,
    by_type,
)
from surefit.diagnoses import nearest
from surefit.diagnoses.codes import codes

Format = Literal["auto", "alpaca", "chat", "text", "pairs", "tokens", "preference", "scored", "prompts"]

MOST_PROCESSES = 64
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
    config: dict[str, Any] = {}

    def conflicts(self) -> Conflicts:
        if self._changed("int8_threshold") and self.quantize != "int8":
            yield "int8_threshold", "int8_threshold has no effect unless quantize is int8"


class LoraAdapter(Section):
    type: Literal["lora"] = "lora"
    rank: Count = 16
    alpha: Positive = 32
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | Annotated[Names, Field(min_length=1)] = "all-linear"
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


class Source(Section):
    """One file, folder, glob or hub id. `format`, `fields` and `prefix` default to those under `data`."""

    path: Location
    subset: Name | None = None
    split: Name | None = None
    weight: Positive | None = None
    format: Format | None = None
    fields: dict[str, Name] | None = None
    prefix: str | None = None


def _sources(value: Any) -> Any:
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in as_list(value)]


Sources = Annotated[list[Source], BeforeValidator(_sources), Field(min_length=1)]


class DataConfig(Section):
    train: Sources
    eval: Sources | None = None
    eval_share: Annotated[Number, Field(gt=0, lt=1)] | None = None
    format: Format = "auto"
    fields: dict[str, Name] = {}
    prefix: str = ""
    chat_template: Name | None = None
    max_length: Auto | Annotated[Whole, Field(ge=2)] = "auto"
    overlong: Literal["truncate", "drop", "stop"] = "truncate"
    bad_rows: Literal["stop", "drop"] = "stop"
    blocks: bool = False
    text_unit: Literal["line", "paragraph", "file"] | None = None
    shuffle: bool = True
    stream: bool = False

    def conflicts(self) -> Conflicts:
        if self.eval_share and self.eval:
            yield "eval_share", "give eval or eval_share, not both"
        if self.eval_share and self.stream:
            yield "eval_share", "a stream has no known size to take eval_share from; give eval"
        if len({source.weight is None for source in self.train}) > 1:
            yield "train", "give a weight to every source in train, or to none"
        if any(source.weight for source in self.eval or []):
            yield "eval", "sources in eval take no weight: every held-out example counts once"
        for fields in (self.fields, *(source.fields or {} for source in self.train + (self.eval or []))):
            if twice := [column for column, uses in Counter(fields.values()).items() if uses > 1]:
                yield "fields", f"fields names the column {twice[0]} twice, so the model would learn to copy it"


# Pairs of keys that say one thing in two ways. An override of one replaces the other.
ALTERNATIVES = [
    ("train", "epochs", "steps"),
    ("train", "batch_size", "batch_tokens"),
    ("data", "eval", "eval_share"),
]


class TrainConfig(Section):
    epochs: Positive | None = None  # 1 unless steps is given
    steps: Count | None = None
    batch_size: Count | None = None  # 16 unless batch_tokens is given
    batch_tokens: Count | None = None
    micro_batch_tokens: Auto | Count = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    recompute: Auto | bool = "auto"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    eval_every: Count | None = None
    save_every: Count | None = None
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


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_8bit", "adafactor", "sgd"] = "adamw"
    lr: Auto | Positive = "auto"
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: Annotated[Whole, Field(ge=0)] = 0
    weight_decay: NotNegative = 0.0
    clip: NotNegative = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    momentum: Fraction = 0.0

    @model_validator(mode="before")
    @classmethod
    def _null_clip_is_off(cls, values: Any) -> Any:
        return values | {"clip": 0} if isinstance(values, dict) and values.get("clip", 0) is None else values

    def conflicts(self) -> Conflicts:
        foreign = {"adafactor": ["betas", "eps", "momentum"], "sgd": ["betas", "eps"]}.get(self.name, ["momentum"])
        yield from ((key, f"{self.name} does not use {key}") for key in foreign if self._changed(key))


# Keys that one engine alone reads. An override that names another engine replaces them too.
ENGINES_KEYS = {"zero_stage": "deepspeed", "shard_across": "fsdp"}


class ParallelConfig(Section):
    engine: Literal["auto", "single", "ddp", "fsdp", "deepspeed"] = "auto"
    processes: Auto | Annotated[Count, Field(le=MOST_PROCESSES)] = "auto"
    zero_stage: Annotated[Whole, Field(ge=1, le=3)] = 3
    offload: Literal["none", "optimizer", "all"] = "none"
    shard_across: Count | None = None
    machines: Count = 1
    machine_rank: Annotated[Whole, Field(ge=0)] | None = None
    rendezvous: Name | None = None
    deepspeed_config: Location | None = None
    accelerate_config: Location | None = None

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
        if self._changed("zero_stage") or self.offload == "optimizer":
            return "deepspeed"
        return "fsdp" if self.offload == "all" or self.shard_across else "auto"

    @property
    def splits_weights(self) -> bool:
        return self.named_engine == "fsdp" or (self.named_engine == "deepspeed" and self.zero_stage == 3)


class WatchdogConfig(Section):
    enabled: bool = True
    stall_seconds: Auto | Annotated[Number, Field(ge=2)] = "auto"
    restarts: Annotated[Whole, Field(ge=0)] = 0

    def conflicts(self) -> Conflicts:
        if not self.enabled and (self._changed("stall_seconds") or self.restarts):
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


class Config(Section):
    model: ModelConfig
    adapter: Adapter | None = None
    data: DataConfig
    objective: ObjectiveConfig = SftObjective()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    watchdog: WatchdogConfig = WatchdogConfig()
    checks: ChecksConfig = ChecksConfig()
    output: Location

    def conflicts(self) -> Conflicts:
        if self.model.quantize != "none" and self.adapter is None:
            yield "model.quantize", "quantized weights are frozen, so model.quantize needs an adapter"
        if self.data.stream and not self.train.steps:
            yield "data.stream", "a stream has no known length, so data.stream needs train.steps"
        for key in ("eval_every", "keep_best"):
            if getattr(self.train, key) not in (None, False, "auto") and not (self.data.eval or self.data.eval_share):
                yield f"train.{key}", f"train.{key} needs data.eval or data.eval_share"
        objective, sources = self.objective, self.data.train + (self.data.eval or [])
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
    def virtual_tokens(self) -> int:
        return self.adapter.virtual_tokens if isinstance(self.adapter, PromptAdapter) else 0
