"""Chooses each setting of a first config, and keeps the reason."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from surefit.checks.data import check_data
from surefit.commands.init.tasks import task_of
from surefit.commands.plan import USUAL_LENGTH, survey
from surefit.config import Config, Draft, LoraAdapter
from surefit.core.diagnoses import Diagnosis, size
from surefit.core.events import Emit, Event, Note, Working
from surefit.core.reporter import Reporter
from surefit.data.corpus import Corpus
from surefit.data.formats import detect
from surefit.data.formats.conversations import Conversation
from surefit.data.formats.records import record_of
from surefit.data.places import BadRow
from surefit.data.readers.rows import Row, columns_of
from surefit.data.readers.sources import not_found, open_source
from surefit.data.tokenization.encoder import ROWS_TO_RECOGNISE, layout_for
from surefit.data.tokenization.template_choice import has_questions, style_of
from surefit.data.tokenization.vocabulary import load_tokenizer
from surefit.memory_plan.auto import AIM
from surefit.models.architecture import Architecture, read_architecture
from surefit.models.inputs import inputs_for
from surefit.training.resolve_data import resolve_data

ROWS_PROFILED = 5000
MOST_UNUSABLE, FEW_ROWS = 0.05, 3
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
    config, _, corpus = _read_without_bad_rows(proposal, working)
    _choose_length(proposal, corpus, int(config.data.max_length))
    config, architecture, corpus = resolve_data(proposal.config, emit)
    check_data(corpus, corpus.vocabulary, Reporter(config.checks.warn, emit))
    _choose_training(proposal, config, architecture, corpus)
    if not (proposal.config.data.eval or proposal.config.data.eval_share):
        emit(Note("no rows are held out, so nothing will tell learning from learning by heart", warning=True))
    if prompts := _sample_prompts(resolve_data(proposal.config, working)[2]):
        proposal.choose("train.sample_prompts", prompts, "held out; answered before and after training")
    _choose_layout(proposal, working)
    return proposal


def _choose_reading(proposal: Proposal, emit: Emit) -> None:
    """Choose the objective, the columns and the template."""
    config = proposal.config
    source, data = config.data.train[0], config.data.of(config.data.train[0])
    if missing := not_found(source):
        raise missing
    is_open = proposal.draft.at(("objective", "type")) is None
    tried = ["preference", *config.objective.formats, "scored"] if is_open else list(config.objective.formats)
    tried = tried if data.format == "auto" else [data.format]
    layout = layout_for(source, data, tried)
    source_rows = open_source(source, layout, False, data.stream)
    if not (rows := _spread(islice(source_rows, 0 if data.transform else ROWS_PROFILED if data.stream else None))):
        return  # preparing says what is wrong
    task = task_of(rows, tried, data, source.path)
    if task.doubt:
        emit(Note(task.doubt, warning=True))
    if "data.fields" in task.keys and len(layout.header_rows) == 1 and (row := min(layout.header_rows)) != 1:
        proposal.choose("data.header_row", row, "it names the columns" if row else "no row names the columns")
    for key, (value, reason) in task.keys.items():
        if is_open or not key.startswith("objective."):
            proposal.choose(key, value, reason)
    config = proposal.config
    data = config.data.of(config.data.train[0])
    if shape := detect.match(
        columns_of(rows), config.objective.formats if data.format == "auto" else [data.format], data
    ):
        _choose_template(proposal, shape, rows[:ROWS_TO_RECOGNISE])


def _spread(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """Return the first rows and a sample of the rest, since a file is often sorted by its label."""
    kept, chance = list[dict[str, Any]](), random.Random(0)
    for count, values in enumerate(values for values, _ in rows if isinstance(values, dict)):
        if count < ROWS_PROFILED:
            kept.append(values)
        elif ROWS_TO_RECOGNISE <= (at := chance.randrange(count + 1)) < ROWS_PROFILED:
            kept[at] = values
    return kept


def _choose_template(proposal: Proposal, shape: detect.Shape, rows: list[dict[str, Any]]) -> None:
    """A model that has a template gets it with no key."""
    model, data = proposal.config.model, proposal.config.data
    is_chat = style_of(shape, rows) == "chat"
    is_bare = not is_chat and (
        not inputs_for(read_architecture(model)).layout.answer_continues_prompt or not has_questions(shape, rows)
    )
    tokenizer = load_tokenizer(model.tokenizer or model.name, model.revision, model.trust_remote_code)
    if not (is_bare or data.prompt_format or data.prefix or tokenizer.chat_template):
        proposal.choose("data.chat_template", "alpaca", "the model has none, and this one needs no new tokens")


def _read_without_bad_rows(proposal: Proposal, emit: Emit) -> tuple[Config, Architecture, Corpus]:
    """A few unusable rows are left out, and named later. More mean that the rows are misread, which stops."""
    try:
        return resolve_data(proposal.config, emit)
    except Diagnosis as refusal:
        if refusal.code != "bad-row":
            raise
        proposal.choose("data.bad_rows", "drop")
        try:
            config, architecture, corpus = resolve_data(proposal.config, emit)
        except Diagnosis as other:
            raise (refusal if other.code == "no-examples" else other) from None
        tallies = [sample.tally for sample in corpus.samples + corpus.held_out_samples]
        bad, rows = sum(each.counts.get("unusable", 0) for each in tallies), sum(each.rows for each in tallies)
        # Dumps of text, as WikiText's, have a blank row between every two paragraphs.
        is_text = all(encoder.style == "text" for encoder in corpus.encoders)
        if bad > max((0.5 if is_text else MOST_UNUSABLE) * rows, min(FEW_ROWS, rows // 4)):
            refusal.message += f"; {bad:,} of the {rows:,} rows cannot be used"
            raise
        proposal.choose("data.bad_rows", "drop", f"{bad:,} of the {rows:,} rows cannot be used; each run names them")
        return config, architecture, corpus


def _choose_length(proposal: Proposal, corpus: Corpus, context: int) -> None:
    if not corpus.parts or corpus.longest <= USUAL_LENGTH:
        return
    if all(encoder.style == "text" for encoder in corpus.encoders):
        proposal.choose("data.max_length", USUAL_LENGTH, "a longer text becomes several examples")
        return
    usual = np.percentile(np.concatenate([part.table.lengths for part in corpus.parts]), LENGTH_PERCENTILE)
    if (length := max(USUAL_LENGTH, 256 * math.ceil(usual / 256))) < min(corpus.longest / 2, context):
        proposal.choose("data.max_length", length, f"{LENGTH_PERCENTILE}% of the rows fit, and a few are far longer")


def _choose_training(proposal: Proposal, config: Config, architecture: Architecture, corpus: Corpus) -> None:
    count = sum(map(len, corpus.parts))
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
    if config.objective.is_cross_entropy and isinstance(config.adapter, LoraAdapter):
        parameters = architecture.skeleton(config.model.trust_remote_code).num_parameters()
        rate = next(rate for most, rate in RATES.items() if parameters <= most)
        proposal.choose("optimizer.lr", rate, f"for LoRA on {parameters / 1e6:,.0f} million parameters")
    proposal.choose("optimizer.warmup_steps", "10%")


def _sample_prompts(corpus: Corpus) -> list[str]:
    """Short held-out questions that stand alone."""
    places, prompts = {example.place for example in corpus.held_out_examples()}, list[str]()
    encoder = (corpus.held_out_encoders or corpus.encoders)[0]
    if not places or not encoder.template or not encoder.objective.is_cross_entropy or encoder.transform:
        return []
    for values, place in encoder.rows:
        record = None
        with suppress(BadRow):  # it shares its line with a held-out row, and is counted already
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
    if not (fitting := [option for option in options if option.utilization <= 1]):
        needed = size(min(sum(option.footprint.device.values()) for option in options))
        hint = "choose a smaller model, or add data.max_length=512; `surefit plan` shows what other hardware holds"
        raise Diagnosis("will-not-fit", f"at its leanest this run needs {needed}, more than is here", help=hint)
    best = min(
        fitting,
        key=lambda each: (
            each.config.parallel.offload != "none",
            each.utilization > AIM,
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
