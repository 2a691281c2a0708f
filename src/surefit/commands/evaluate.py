"""`surefit eval`: a run's model beside the one that it started from, on held-out rows."""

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
from surefit.data.corpus import OF_FILES, Corpus
from surefit.data.examples import Example, Prompt, Scored
from surefit.data.readers.rows import kind_of
from surefit.data.steps import digest_of, random_keys
from surefit.models.adapters import attach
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
from surefit.training.provenance import other_model
from surefit.training.resolve_data import resolve_data
from surefit.training.run_folder import SIDES, RunFolder
from surefit.training.trained_model import TrainedModel

Scores = dict[str, dict[str, float]]  # by name and side
PROBE = "Is 12.5 more than café?"


@dataclass(frozen=True)
class Request:
    data: str | None = None  # in place of the run's held-out rows
    overrides: Sequence[str] = ()
    limit: int = 200  # of the answers that each model writes
    max_new_tokens: int | None = None


def evaluate(finished: TrainedModel, asked: Request, emit: Emit) -> dict[str, Any]:
    """Returns what it writes to the run's folder."""
    run, config = finished.run, finished.config
    if not run or not config:
        raise Diagnosis("model-not-found", f"{finished.name} is not a run", help="name the folder that was its output")
    if config.objective.is_custom:
        _require_trust(finished, "the run's objective says how its rows are read, and it")
        config = with_custom_settings(config)
    if not (asked.data or config.data.eval or config.data.eval_share):
        raise Diagnosis("no-examples", f"{run.path} has no held-out rows", help="name a file of them with --data")
    if config.objective.trains_score_head and (asked.data or asked.overrides):
        message = "a reward model writes no answers, so only its recorded scores can be shown"
        raise Diagnosis("bad-config", message, help="set data.eval to those rows, and run `surefit train` again")
    result: dict[str, Any] = {"data": asked.data, "held_out": True, "scores": {}, "answers": []}
    if not config.objective.trains_score_head:
        finished.require_same_start()
        read, architecture, corpus = _read_rows(config, run, finished, asked, emit)
        _require_same_tokens(finished, config, read, corpus, asked)
        result["held_out"] = _are_the_runs_own(run, config, corpus, asked, emit)
        result["overrides"] = list(map(masked, asked.overrides))
        with memory_errors_explained():
            result |= _measured(finished, read, architecture, corpus, asked, emit)
    if not (config.objective.is_cross_entropy or asked.data):
        result["scores"] |= {f"{config.objective.public_type} {name}": own for name, own in run.held_out().items()}
    try:
        emit(Note(f"the scores are kept in {run.score_files().save(result)}"))
    except Diagnosis as failure:
        emit(Note(f"{failure.message} ({failure.saw})", warning=True))
    return result


def _read_rows(
    config: Config, run: RunFolder, finished: TrainedModel, asked: Request, emit: Emit
) -> tuple[Config, Architecture, Corpus]:
    if foreign := [each for each in asked.overrides if not each.strip().startswith("data.")]:
        raise Diagnosis("bad-config", f"{foreign[0]} has no bearing on an evaluation", help="only keys of data do")
    values = config.as_given()
    data = values["data"]
    values["model"]["trust_remote_code"] = finished.weights.trust_remote_code
    if asked.data:  # read as the first training source was, and in its place, so that that need not be here
        own = config.data.of(config.data.train[0])
        keeps_format = config.objective.is_cross_entropy and not (own.named_template or own.prompt)
        of_training = {"eval", "eval_share", "deduplicate", "stream"}
        is_alike = kind_of(Path(asked.data)) == kind_of(Path(config.data.train[0].path))
        data = own.model_dump(exclude_defaults=True, exclude=of_training.union(() if is_alike else OF_FILES))
        data |= {"train": asked.data, "format": own.format if keeps_format else "auto"}
        values = {key: values.get(key) for key in ("model", "adapter", "output")}
        values["train"] = {"seed": config.train.seed}
    draft = Draft.read(values | {"data": data}, asked.overrides)
    if draft.at(("data", "transform")) or any(source.transform for source in draft.validate().data.sources):
        _require_trust(finished, "the run's rows pass through data.transform, which")
    return resolve_data(draft.validate(), emit, run, "eval" if asked.data else "train")


def _require_same_tokens(finished: TrainedModel, config: Config, read: Config, corpus: Corpus, asked: Request) -> None:
    """The rows are written by the starting model's tokenizer and template, which must still be those of the export."""
    now, exported = corpus.tokenizer_for_export(), tokenizer_of(finished.name, finished.weights)
    is_same_format = not asked.data or (len(config.data.train), read.data.format) == (1, config.data.format)
    changed = "vocabulary" * (not _plain_tokens(now) <= exported.get_vocab().items())
    if is_same_format and not (changed or asked.overrides):
        changed = "template" * (prompt_ids(now, PROBE, config.data) != prompt_ids(exported, PROBE, config.data))
    if changed:
        hint = (
            f"restore it, or name a copy of the earlier one in model.tokenizer of {Path(config.output, 'config.yaml')}"
        )
        changes = [f"its {changed} is not the one that {finished.name} was trained with"]
        raise other_model(config.model.tokenizer or config.model.name, changes, hint)


def _plain_tokens(tokenizer: Any) -> set[tuple[str, int]]:
    return tokenizer.get_vocab().items() - tokenizer.get_added_vocab().items()


def _are_the_runs_own(run: RunFolder, config: Config, corpus: Corpus, asked: Request, emit: Emit) -> bool:
    """Only the rows that it held out are known not to have been trained on."""
    if asked.data:
        if Path(asked.data).expanduser().resolve() in (Path(source.path).resolve() for source in config.data.train):
            emit(Note(f"the run trained on {asked.data}, so these scores show what it knows by heart", warning=True))
        return False
    are_same = run.summary().get("definition", {}).get("eval_data") == digest_of(corpus.held_out)
    if not (are_same or asked.overrides):
        emit(Note("these are not the rows that the run held out, so it may have trained on them", warning=True))
    return bool(are_same)


def _require_trust(finished: TrainedModel, what: str) -> None:
    """A run folder may come from someone else, so its config alone does not let code run."""
    if not finished.weights.trust_remote_code:
        raise Diagnosis("bad-config", f"{what} is code", help="if you trust it, add --trust-remote-code")


def _measured(
    finished: TrainedModel, config: Config, architecture: Architecture, corpus: Corpus, asked: Request, emit: Emit
) -> dict[str, Any]:
    tokenizer, hardware = corpus.vocabulary.tokenizer, hardware_for(finished)
    rows = list(corpus.in_file_order() if asked.data else corpus.held_out_examples())
    examples = [each for each in rows if not isinstance(each, Scored) or each.score]  # of a pair, the chosen counts
    if len(examples) < len(rows):
        emit(Note(f"{len(rows) - len(examples):,} rows hold undesirable answers, and are no references"))
    answered = [each.plain for each in examples if not isinstance(each, Prompt)]
    questions = _questions(examples, asked.limit, emit)
    stops, limit = corpus.stop_tokens(), asked.max_new_tokens or _room_for(questions, config)
    references = [None if each.reference is None else text_of(tokenizer, each.reference, stops) for each in questions]
    scores: Scores = {}
    result: dict[str, Any] = {"examples": len(answered), "scores": scores, "max_new_tokens": limit}
    result["answers"] = [
        {"place": str(prompt.place), "prompt": tokenizer.decode(prompt.input_ids), "reference": reference}
        for (prompt, _), reference in zip(questions, references, strict=True)
    ]
    for side in SIDES:
        emit(Note(f"evaluating the {side} model" if side == "base" else "evaluating the run's model"))
        model = (
            _base(config, architecture, corpus, hardware, emit)
            if side == "base"
            else _exported(finished, hardware, emit)
        )
        prove_fast_path(model, probes(rows), ALONE, emit)
        own = {"loss": mean_loss(model, answered, emit)} if answered else {}
        drawn = answers(model, [each.prompt for each in questions], stops, limit, emit)
        texts = [text_of(tokenizer, ids, stops) for ids in drawn]
        if questions and None not in references:
            near, result["bleu"] = similarity(texts, [text or "" for text in references])
            own |= near
        if questions:
            own["answers that end"] = 100 * sum(bool(ids) and ids[-1] in stops for ids in drawn) / len(drawn)
        for name, value in own.items():
            scores.setdefault(name, {})[side] = value
        for entry, text in zip(result["answers"], texts, strict=True):
            entry[side] = text
        del model
        gc.collect()
    return result


def _questions(examples: list[Example], limit: int, emit: Emit) -> list[Question]:
    """Drawn from all through the rows, and the same ones every time."""
    questions = list(filter(None, map(question_in, examples)))
    if unasked := len(examples) - len(questions):
        emit(Note(f"{unasked:,} examples are supervised throughout, and have no prompt to answer"))
    if len(questions) > limit:
        emit(Note(f"{limit:,} of the {len(questions):,} prompts are answered; --limit changes that"))
    return [questions[at] for at in sorted(random_keys(len(questions), 0).argsort()[:limit])]


def _room_for(questions: list[Question], config: Config) -> int:
    """Half as much again as the longest reference."""
    longest = max((len(each.reference or ()) for each in questions), default=0)
    return 8 + longest * 3 // 2 if longest else config.objective.new_tokens


def _base(config: Config, architecture: Architecture, corpus: Corpus, hardware: Hardware, emit: Emit) -> LanguageModel:
    """With any adapter that the run went on from."""
    vocabulary = corpus.vocabulary
    reporter = Reporter(["unused-weights"], emit)
    network = starting_network(config, architecture, vocabulary, hardware, hardware.dtype, ShardedLoader(), reporter)
    if config.adapter and config.adapter.init_from:
        network = attach(network, config.adapter, architecture, vocabulary, emit)
    return LanguageModel(network, architecture, hardware)


def _exported(finished: TrainedModel, hardware: Hardware, emit: Emit) -> LanguageModel:
    trained = load_saved_model(finished.name, finished.weights, hardware, hardware.dtype, emit)
    return LanguageModel(trained.network, trained.architecture, hardware)
