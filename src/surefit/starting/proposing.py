"""Chooses each setting of a first config, and keeps the reason."""

import math
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from surefit.checks.data import check_data
from surefit.config import Config, Draft
from surefit.config.objectives import OBJECTIVE_OF_ROWS
from surefit.data import formats
from surefit.data.conversations import Conversation
from surefit.data.corpus import Corpus
from surefit.data.encoding import ROWS_TO_RECOGNISE
from surefit.data.records import record_of
from surefit.data.rows import Layout
from surefit.data.sources import not_found, open_source
from surefit.data.vocabulary import load_tokenizer
from surefit.diagnoses import Diagnosis, size
from surefit.events import Emit, Event, Note, Working
from surefit.events.gate import Gate
from surefit.models.architecture import read_architecture
from surefit.planning.choosing import AIM
from surefit.starting.columns import reading_of
from surefit.training.preparing import Prepared, prepare
from surefit.training.surveying import USUAL_LENGTH, survey

LENGTH_PERCENTILE = 99
FEWEST_TO_SPLIT, MOST_HELD_OUT = 20, 500
# In 25 steps a small model took on the manner of 35 answers, and in 90 their facts too.
FEWEST_STEPS, MOST_EPOCHS = 80, 10
# The batch size and the epochs, for fewer than this many examples.
LENGTHS = {200: (4, 3), 2000: (8, 3), 20_000: (16, 2), math.inf: (16, 1)}
# LoRA's rate under SFT, for a model of up to this many parameters.
RATES = {5e8: 1e-3, 3e9: 5e-4, math.inf: 2e-4}
SAMPLE_PROMPTS, LONGEST_SAMPLE = 2, 200


class Proposal:
    """The user's overrides win over every choice."""

    def __init__(self, values: dict[str, Any], overrides: Sequence[str]) -> None:
        self.heading = ""
        self._chosen = Draft(values)
        self._overrides = overrides
        self._reasons: dict[str, tuple[Any, str]] = {}

    @property
    def draft(self) -> Draft:
        return self._chosen.overridden(self._overrides)

    @property
    def config(self) -> Config:
        return self.draft.validate()

    def choose(self, key: str, value: Any, reason: str = "") -> None:
        """A reason never holds the user's text."""
        self._chosen.put(tuple(key.split(".")), value, "chosen by init")
        self._reasons[key] = value, reason

    def reason(self, key: str) -> str:
        value, reason = self._reasons.get(key, (None, ""))
        return reason if self.draft.at(tuple(key.split("."))) == value else ""


def propose(model: str, data: str, overrides: Sequence[str], emit: Emit) -> Proposal:
    name = re.sub(r"\W+", "-", Path(Path(data).name.removesuffix(".gz")).stem).strip("-") or "mine"
    proposal = Proposal({"model": {"name": model}, "data": {"train": data}, "output": f"runs/{name}"}, overrides)
    if proposal.draft.at(("adapter", "type")) is None:
        proposal.choose("adapter.type", "lora", "remove this section to train every weight")

    def working(event: Event) -> None:
        if isinstance(event, Working):
            emit(event)

    _choose_reading(proposal, emit)
    _choose_length(proposal, prepare(proposal.config, working))
    prepared = prepare(proposal.config, emit)
    check_data(prepared.corpus, prepared.vocabulary, Gate(prepared.config.checks.warn, emit))
    _choose_training(proposal, prepared)
    if not (proposal.config.data.eval or proposal.config.data.eval_share):
        emit(Note("no rows are held out, so nothing will tell learning from learning by heart", warning=True))
    if prompts := _sample_prompts(prepare(proposal.config, working).corpus):
        proposal.choose("train.sample_prompts", prompts, "held out; answered before and after training")
    _choose_layout(proposal, working)
    return proposal


def _choose_reading(proposal: Proposal, emit: Emit) -> None:
    """The objective, the columns and the template."""
    config = proposal.config
    source, data = config.data.train[0], config.data.of(config.data.train[0])
    if missing := not_found(source):
        raise missing
    is_open = proposal.draft.at(("objective", "type")) is None
    tried = ["preference", *config.objective.formats, "scored"] if is_open else list(config.objective.formats)
    tried = tried if data.format == "auto" else [data.format]
    layout = Layout(lambda cells: formats.match(cells, tried, data.fields) is not None, "line", source.subset)
    first = islice(open_source(source, layout, False, True), 0 if data.transform else ROWS_TO_RECOGNISE)
    reading = reading_of([row for row, _ in first if isinstance(row, dict)], tried, data.fields, source.path)
    if reading.doubt:
        emit(Note(reading.doubt, warning=True))
    if reading.fields:
        proposal.choose("data.fields", reading.fields, "check this: source asks, and target answers")
    if not (shape := reading.shape):
        return  # preparing says what is wrong
    if is_open and shape.format in OBJECTIVE_OF_ROWS:
        proposal.choose("objective.type", OBJECTIVE_OF_ROWS[shape.format], f"these are {shape.format} rows")
    if shape.format == "text" and source.path.lower().endswith(".txt"):
        proposal.choose("data.overlong", "split", "a long line becomes several examples")
    is_bare = read_architecture(config.model).encoder_decoder and shape.format != "chat"
    has_prompts = shape.format not in formats.UNTEMPLATED and (
        shape.format != "preference" or "source" in shape.columns
    )
    if has_prompts and not (is_bare or data.prompt or data.prefix):
        model = config.model
        if load_tokenizer(model.tokenizer or model.name, model.revision, model.trust_remote_code).chat_template:
            proposal.choose("data.chat_template", "model", "the model's own")
        else:
            proposal.choose("data.chat_template", "alpaca", "the model has none, and this one needs no new tokens")


def _choose_length(proposal: Proposal, prepared: Prepared) -> None:
    corpus, context = prepared.corpus, prepared.config.data.max_length
    if corpus.parts and corpus.longest > USUAL_LENGTH:
        usual = np.percentile(np.concatenate([part.table.lengths for part in corpus.parts]), LENGTH_PERCENTILE)
        if (length := max(USUAL_LENGTH, 256 * math.ceil(usual / 256))) < min(corpus.longest, int(context)):
            proposal.choose("data.max_length", length, f"{LENGTH_PERCENTILE}% of the rows fit; the rest are cut")


def _choose_training(proposal: Proposal, prepared: Prepared) -> None:
    config, count = prepared.config, sum(map(len, prepared.corpus.parts))
    if config.data.stream:
        return
    if count >= FEWEST_TO_SPLIT and not config.data.eval:
        held_out = min(MOST_HELD_OUT, count // 10)
        proposal.choose("data.eval_share", held_out, f"of {count:,} examples, these are kept back to judge the run")
        count -= held_out
    batch, epochs = next(length for bound, length in LENGTHS.items() if count < bound)
    if proposal.draft.at(("train", "batch_size")):
        batch = config.train.batch_size or batch
    epochs = min(MOST_EPOCHS, max(epochs, math.ceil(FEWEST_STEPS / math.ceil(count / batch))))
    proposal.choose("train.epochs", epochs, "passes over the rows; more learn more of them by heart")
    proposal.choose("train.batch_size", batch, "examples a step, on any number of devices")
    if proposal.config.data.eval_share or config.data.eval:
        proposal.choose("train.eval_every", "20%", "of the run")
    if config.objective.is_cross_entropy and config.adapter and not config.virtual_tokens:
        parameters = prepared.architecture.skeleton(config.model.trust_remote_code).num_parameters()
        rate = next(rate for most, rate in RATES.items() if parameters <= most)
        proposal.choose("optimizer.lr", rate, f"for LoRA on {parameters / 1e6:,.0f} million parameters")
    proposal.choose("optimizer.warmup_steps", "10%")


def _sample_prompts(corpus: Corpus) -> list[str]:
    """Short held-out questions that stand alone."""
    places, prompts = {example.place for example in corpus.held_out_examples()}, list[str]()
    encoder = (corpus.held_out_encoders or corpus.encoders)[0]
    if not places or not encoder.objective.is_cross_entropy or encoder.transform:
        return []
    for values, place in encoder.rows:
        record = record_of(values, encoder.shape) if place in places and isinstance(values, dict) else None
        if isinstance(record, Conversation) and len(record.messages) == 2 and not record.tools:
            question = record.messages[0]
            if "input" not in question and len(question["content"]) <= LONGEST_SAMPLE:
                prompts.append(question["content"])
        if len(prompts) == SAMPLE_PROMPTS:
            break
    return prompts


def _choose_layout(proposal: Proposal, emit: Emit) -> None:
    """Nothing, where `auto` finds a layout that fits. Else quantizing comes first, and then offloading."""
    options = survey(proposal.config, False, 1, None, None, emit)[1]
    if not (fitting := [option for option in options if option.strain <= 1]):
        needed = size(min(sum(option.footprint.device.values()) for option in options))
        hint = "choose a smaller model, or add data.max_length=512; `surefit plan` shows what other hardware holds"
        raise Diagnosis("will-not-fit", f"at its leanest this run needs {needed}, more than is here", help=hint)
    best = min(
        fitting,
        key=lambda each: (
            each.config.parallel.offload != "none",
            each.strain > AIM,
            each.config.model.quantize != "none",
        ),
    )
    values, needed = best.overrides(), size(sum(best.footprint.device.values()))
    keys = [key for key, usual in (("model.quantize", "none"), ("optimizer.name", "adamw")) if values[key] != usual]
    if values["parallel.offload"] != "none":
        keys += [key for key in values if key.startswith("parallel.") and values[key]]
    for key in keys:
        proposal.choose(key, values[key], "so that the run fits this machine")
    proposal.heading = f"It needs about {needed} on each {best.config.train.device} device."
