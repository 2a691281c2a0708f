"""`surefit eval` scores a run's model and the model that it started from on the same held-out rows."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefit.commands.eval_passes import Question, answers, mean_loss, question_in, text_of
from surefit.commands.generate import hardware_for
from surefit.commands.text_metrics import similarity
from surefit.config import Config, Draft
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.core.reporter import Reporter
from surefit.core.secrets import masked
from surefit.core.world import ALONE
from surefit.data.corpus import FILE_KEYS, Corpus
from surefit.data.examples import Example, Prompt, Scored
from surefit.data.readers.rows import kind_of
from surefit.data.steps import digest_of, random_keys
from surefit.models.adapters import attach_adapter
from surefit.models.architecture import Architecture
from surefit.models.build import starting_network
from surefit.models.fastpath.proofs import probes, prove_fast_path
from surefit.models.hardware import Hardware
from surefit.models.language_model import LanguageModel
from surefit.models.out_of_memory import memory_errors_explained
from surefit.models.prompts import prompt_ids
from surefit.models.saved_model import load_saved_model, tokenizer_of
from surefit.models.sharded_loading import ShardedLoader
from surefit.objectives import with_custom_settings
from surefit.training.eval_files import STOP_RATE
from surefit.training.metrics_log import SIDES
from surefit.training.provenance import model_changed
from surefit.training.resolve_data import resolve_data
from surefit.training.run_folder import RunFolder
from surefit.training.trained_model import TrainedModel

PROBE = "Is 12.5 more than café?"


@dataclass(frozen=True)
class EvalOptions:
    data: str | None = None  # a file to score on instead of the run's held-out rows
    overrides: Sequence[str] = ()
    limit: int = 200  # how many prompts each model answers
    max_new_tokens: int | None = None


def evaluate(trained: TrainedModel, options: EvalOptions, emit: Emit) -> dict[str, Any]:
    """Return the scores and the answers, and save them in the run's folder."""
    run, config = trained.run, trained.config
    if not run or not config:
        raise Diagnosis("model-not-found", f"{trained.name} is not a run", help="name the output folder of a run")
    if config.objective.is_custom:
        _require_trust(trained, "reading the run's rows needs its custom objective")
        config = with_custom_settings(config)
    if not (options.data or config.data.eval or config.data.eval_share):
        raise Diagnosis("no-examples", f"{run.path} has no held-out rows", help="name a file of them with --data")
    if config.objective.trains_score_head and (options.data or options.overrides):
        message = "a reward model writes no answers, so only its recorded scores can be shown"
        raise Diagnosis("bad-config", message, help="set data.eval to those rows, and run `surefit train` again")
    result: dict[str, Any] = {"data": options.data, "held_out": True, "scores": {}, "answers": []}
    if not config.objective.trains_score_head:
        trained.require_same_start()
        read, architecture, corpus = _read_rows(config, run, trained, options, emit)
        _require_same_tokens(trained, config, read, corpus, options)
        result["held_out"] = _are_held_out(run, config, corpus, options, emit)
        result["overrides"] = list(map(masked, options.overrides))
        with memory_errors_explained():
            result |= _measure(trained, read, architecture, corpus, options, emit)
    if not (config.objective.is_cross_entropy or options.data):
        result["scores"] |= {f"{config.objective.public_type} {name}": sides for name, sides in run.held_out().items()}
        result["from_training"] = config.objective.public_type
    try:
        emit(Note(f"the scores are saved in {run.score_files().save(result)}"))
    except Diagnosis as failure:
        emit(Note(f"{failure.message} ({failure.saw})", warning=True))
    return result


def _read_rows(
    config: Config, run: RunFolder, trained: TrainedModel, options: EvalOptions, emit: Emit
) -> tuple[Config, Architecture, Corpus]:
    if other := [each for each in options.overrides if not each.strip().startswith("data.")]:
        message = f"surefit eval accepts only data.* overrides, and was given {other[0]}"
        raise Diagnosis("bad-config", message, help="remove it; the other settings are read from the run")
    values = config.as_given()
    data = values["data"]
    values["model"]["trust_remote_code"] = trained.weights.trust_remote_code
    if options.data:  # The file takes the place and the settings of the first training source, which may be gone.
        first = config.data.for_source(config.data.train[0])
        keeps_format = config.objective.is_cross_entropy and not (first.named_template or first.prompt)
        training_only = {"eval", "eval_share", "deduplicate", "stream"}
        is_same_kind = kind_of(Path(options.data)) == kind_of(Path(config.data.train[0].path))
        data = first.model_dump(exclude_defaults=True, exclude=training_only.union(() if is_same_kind else FILE_KEYS))
        data |= {"train": options.data, "format": first.format if keeps_format else "auto"}
        values = {key: values.get(key) for key in ("model", "adapter", "output")}
        values["train"] = {"seed": config.train.seed}
    draft = Draft.read(values | {"data": data}, options.overrides)
    if draft.at(("data", "transform")) or any(source.transform for source in draft.validate().data.sources):
        _require_trust(trained, "the run's rows pass through data.transform")
    return resolve_data(draft.validate(), emit, run, "eval" if options.data else "train")


def _require_same_tokens(
    trained: TrainedModel, config: Config, read: Config, corpus: Corpus, options: EvalOptions
) -> None:
    """Refuse if the starting model's tokenizer or template, which encodes the rows, differs from the export's."""
    now, exported = corpus.tokenizer_for_export(), tokenizer_of(trained.name, trained.weights)
    is_same_format = not options.data or (len(config.data.train), read.data.format) == (1, config.data.format)
    changed = "vocabulary" * (not _plain_tokens(now) <= exported.get_vocab().items())
    if is_same_format and not (changed or options.overrides):
        changed = "template" * (prompt_ids(now, PROBE, config.data) != prompt_ids(exported, PROBE, config.data))
    if changed:
        hint = f"restore it, or name a copy of the old one in model.tokenizer of {Path(config.output, 'config.yaml')}"
        changes = [f"its {changed} is not the one that {trained.name} was trained with"]
        raise model_changed(config.model.tokenizer or config.model.name, changes, hint)


def _plain_tokens(tokenizer: Any) -> set[tuple[str, int]]:
    return tokenizer.get_vocab().items() - tokenizer.get_added_vocab().items()


def _are_held_out(run: RunFolder, config: Config, corpus: Corpus, options: EvalOptions, emit: Emit) -> bool:
    """Say whether these are the rows that the run held out. Any others may have been trained on."""
    if options.data:
        if Path(options.data).expanduser().resolve() in (Path(source.path).resolve() for source in config.data.train):
            emit(Note(f"the run trained on {options.data}, so these scores show what it has memorized", warning=True))
        return False
    are_same = run.summary().get("definition", {}).get("eval_data") == digest_of(corpus.held_out)
    if not (are_same or options.overrides):
        emit(Note("these are not the rows that the run held out, so it may have trained on them", warning=True))
    return bool(are_same)


def _require_trust(trained: TrainedModel, reason: str) -> None:
    """A run folder may come from someone else, so its config alone does not let code run."""
    if not trained.weights.trust_remote_code:
        raise Diagnosis("bad-config", f"{reason}, which is code", help="if you trust it, add --trust-remote-code")


def _measure(
    trained: TrainedModel, config: Config, architecture: Architecture, corpus: Corpus, options: EvalOptions, emit: Emit
) -> dict[str, Any]:
    tokenizer, hardware = corpus.vocabulary.tokenizer, hardware_for(trained)
    rows = list(corpus.in_file_order() if options.data else corpus.held_out_examples())
    examples = [each for each in rows if not isinstance(each, Scored) or each.score]  # a pair keeps its chosen answer
    if len(examples) < len(rows):
        emit(Note(f"{len(rows) - len(examples):,} rows are skipped, since their answers are marked undesirable"))
    answered = [each.plain for each in examples if not isinstance(each, Prompt)]
    questions = _questions(examples, options.limit, emit)
    stops, limit = corpus.stop_tokens(), options.max_new_tokens or _default_max_new_tokens(questions, config)
    references = [None if each.reference is None else text_of(tokenizer, each.reference, stops) for each in questions]
    scores: dict[str, dict[str, float]] = {}  # by score name, and then by "base" or "run"
    result: dict[str, Any] = {"examples": len(answered), "scores": scores, "max_new_tokens": limit}
    result["answers"] = [
        {"place": str(prompt.place), "prompt": tokenizer.decode(prompt.input_ids), "reference": reference}
        for (prompt, _), reference in zip(questions, references, strict=True)
    ]
    for side in SIDES:
        emit(Note("evaluating the base model" if side == "base" else "evaluating the run's model"))
        if side == "base":
            model = _load_base(config, architecture, corpus, hardware, emit)
        else:
            model = _load_exported(trained, hardware, emit)
        prove_fast_path(model, probes(rows), ALONE, emit)
        measured = {"loss": mean_loss(model, answered, emit)} if answered else {}
        generated = answers(model, [each.prompt for each in questions], stops, limit, emit)
        texts = [text_of(tokenizer, ids, stops) for ids in generated]
        if questions and None not in references:
            text_scores, result["bleu"] = similarity(texts, [text or "" for text in references])
            measured |= text_scores
        if questions:
            measured[STOP_RATE] = 100 * sum(bool(ids) and ids[-1] in stops for ids in generated) / len(generated)
        for name, value in measured.items():
            scores.setdefault(name, {})[side] = value
        for entry, text in zip(result["answers"], texts, strict=True):
            entry[side] = text
        del model
        gc.collect()
    return result


def _questions(examples: list[Example], limit: int, emit: Emit) -> list[Question]:
    """Return a fixed random sample of the examples that have a prompt."""
    questions = list(filter(None, map(question_in, examples)))
    if unasked := len(examples) - len(questions):
        emit(Note(f"{unasked:,} examples have no prompt to answer, since all their tokens are supervised"))
    if len(questions) > limit:
        emit(Note(f"{limit:,} of the {len(questions):,} prompts are answered; --limit changes that"))
    return [questions[at] for at in sorted(random_keys(len(questions), 0).argsort()[:limit])]


def _default_max_new_tokens(questions: list[Question], config: Config) -> int:
    longest = max((len(each.reference or ()) for each in questions), default=0)
    return 8 + longest * 3 // 2 if longest else config.objective.new_tokens


def _load_base(
    config: Config, architecture: Architecture, corpus: Corpus, hardware: Hardware, emit: Emit
) -> LanguageModel:
    """Load the model that the run started from, with any adapter that it continued."""
    vocabulary = corpus.vocabulary
    reporter = Reporter(["unused-weights"], emit)
    network = starting_network(config, architecture, vocabulary, hardware, hardware.dtype, ShardedLoader(), reporter)
    if config.adapter and config.adapter.init_from:
        network = attach_adapter(network, config.adapter, architecture, vocabulary, emit)
    return LanguageModel(network, architecture, hardware)


def _load_exported(trained: TrainedModel, hardware: Hardware, emit: Emit) -> LanguageModel:
    loaded = load_saved_model(trained.name, trained.weights, hardware, hardware.dtype, emit)
    return LanguageModel(loaded.network, loaded.architecture, hardware)
