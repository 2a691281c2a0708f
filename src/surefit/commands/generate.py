"""A finished model that answers: one prompt, or a conversation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.data.formats.conversations import Message
from surefit.kernels.distribution import Distribution
from surefit.models.generation import generate_one
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.language_model import LanguageModel
from surefit.models.prompts import answer_text, prompt_ids, takes_turns
from surefit.models.saved_model import load_saved_model, stored_architecture
from surefit.training.trained_model import TrainedModel

Show = Callable[[str], None]


def hardware_for(finished: TrainedModel) -> Hardware:
    """Nothing watches an answer for overflow, so fp16 is only for a model that was trained or stored in it."""
    hardware = choose_hardware(precision="fp32" if finished.precision == "fp32" else "auto")
    if hardware.precision != "fp16" or finished.precision == "fp16":
        return hardware
    is_stored_so = stored_architecture(finished.name, finished.weights).stored_dtype == torch.float16
    return hardware if is_stored_so else choose_hardware(precision="fp32")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0


class Generator:
    def __init__(self, finished: TrainedModel, sampling: Sampling, emit: Emit) -> None:
        if stored_architecture(finished.name, finished.weights).scores:
            message = f"{finished.name} is a reward model: it scores answers, and writes none"
            raise Diagnosis("bad-prompt", message, help="name it in objective.rewards, to train a policy against it")
        if sampling.seed and not sampling.temperature:
            emit(Note("--seed has no effect on greedy answers; add --temperature", warning=True))
        hardware = hardware_for(finished)
        self._trained = load_saved_model(finished.name, finished.weights, hardware, hardware.dtype, emit)
        self._data = finished.config.data if finished.config else None
        self._sampling = sampling
        self._emit = emit
        self._model = LanguageModel(self._trained.network, self._trained.architecture, hardware)
        self._turn = count()

    @property
    def remembers(self) -> bool:
        """Whether its template has a place for earlier turns."""
        data = self._data
        are_bare_pairs = (
            data
            and data.format == "pairs"
            and not any(each.named_template or each.prompt_format for each in map(data.of, data.train))
        )
        return takes_turns(self._trained.tokenizer, data) and not are_bare_pairs

    def has_room(self, prompt: str, earlier: Sequence[Message]) -> bool:
        needed = len(prompt_ids(self._trained.tokenizer, prompt, self._data, earlier)) + self._sampling.max_new_tokens
        return needed <= self._trained.architecture.natural_length(self._trained.tokenizer)

    def answer(self, prompt: str, earlier: Sequence[Message] = (), show: Show | None = None) -> str:
        """`show` gets the answer in pieces, as it is written."""
        tokenizer, sampling = self._trained.tokenizer, self._sampling
        ids, stream = prompt_ids(tokenizer, prompt, self._data, earlier), _Stream(tokenizer, show) if show else None
        temperature = sampling.temperature and max(sampling.temperature, 1e-6)
        distribution, seed = (
            Distribution(temperature, tuple(self._trained.stop_tokens)),
            (sampling.seed % 2**64, next(self._turn)),
        )
        new = generate_one(self._model, ids, distribution, sampling.max_new_tokens, seed, on_token=stream)
        text = answer_text(tokenizer, new)
        if stream:
            stream.catch_up(text + "\n")
        if len(new) == sampling.max_new_tokens:
            self._emit(Note(f"the answer was cut at --max-new-tokens {len(new)}", warning=True))
        return text


class Chat:
    def __init__(self, speaker: Generator, system: str | None, emit: Emit) -> None:
        if system and not speaker.remembers:
            raise Diagnosis("bad-prompt", "this model's template has no turns", help="leave out --system")
        if not speaker.remembers:
            emit(Note("this model was not trained on conversations, so it answers each line alone"))
        self._speaker = speaker
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._emit = emit

    def reset(self) -> None:
        self._turns.clear()

    def reply(self, prompt: str, show: Show) -> None:
        known = len(self._turns)
        while self._turns and not self._speaker.has_room(prompt, self._opening + self._turns):
            del self._turns[:2]
        if lost := known - len(self._turns):
            self._emit(Note(f"the context is full, so the {lost} oldest turns are forgotten", warning=True))
        text = self._speaker.answer(prompt, self._opening + self._turns, show)
        if self._speaker.remembers:
            self._turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]


class _Stream:
    """Shows each new piece of an answer's text."""

    def __init__(self, tokenizer: Any, show: Show) -> None:
        self._tokenizer = tokenizer
        self._show = show
        self._shown = 0

    def __call__(self, ids: list[int]) -> None:
        self.catch_up(answer_text(self._tokenizer, ids).rstrip("\ufffd"))  # half of a character may yet be completed

    def catch_up(self, text: str) -> None:
        self._show(text[self._shown :])
        self._shown = max(self._shown, len(text))
