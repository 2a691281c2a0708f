"""`surefit generate` and `surefit chat` answer a prompt, or hold a conversation, with a trained model."""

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
from surefit.models.prompts import answer_text, prompt_ids, uses_chat_template
from surefit.models.saved_model import load_saved_model, stored_architecture
from surefit.training.trained_model import TrainedModel

Show = Callable[[str], None]


def hardware_for(trained: TrainedModel) -> Hardware:
    """Nothing checks generation for overflow, so fp16 is used only for a model that was trained or stored in it."""
    hardware = choose_hardware(precision="fp32" if trained.precision == "fp32" else "auto")
    if hardware.precision != "fp16" or trained.precision == "fp16":
        return hardware
    is_stored_in_fp16 = stored_architecture(trained.name, trained.weights).stored_dtype == torch.float16
    return hardware if is_stored_in_fp16 else choose_hardware(precision="fp32")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0


class Generator:
    def __init__(self, trained: TrainedModel, sampling: Sampling, emit: Emit) -> None:
        if stored_architecture(trained.name, trained.weights).scores:
            message = f"{trained.name} is a reward model, which scores answers and cannot write them"
            raise Diagnosis("bad-prompt", message, help="name it in objective.rewards, to train a policy against it")
        if sampling.seed and not sampling.temperature:
            emit(Note("--seed has no effect on greedy answers; add --temperature", warning=True))
        hardware = hardware_for(trained)
        self._loaded = load_saved_model(trained.name, trained.weights, hardware, hardware.dtype, emit)
        self._data = trained.config.data if trained.config else None
        self._sampling = sampling
        self._emit = emit
        self._model = LanguageModel(self._loaded.network, self._loaded.architecture, hardware)
        self._turn = count()

    @property
    def is_multi_turn(self) -> bool:
        """Say whether the model's template has a place for earlier turns."""
        data = self._data
        if data and data.format == "pairs":
            sources = map(data.for_source, data.train)
            if not any(each.named_template or each.prompt_format for each in sources):
                return False
        return uses_chat_template(self._loaded.tokenizer, data)

    def has_room(self, prompt: str, earlier: Sequence[Message]) -> bool:
        needed = len(prompt_ids(self._loaded.tokenizer, prompt, self._data, earlier)) + self._sampling.max_new_tokens
        return needed <= self._loaded.architecture.natural_length(self._loaded.tokenizer)

    def answer(self, prompt: str, earlier: Sequence[Message] = (), show: Show | None = None) -> str:
        """Return the answer. If `show` is given, it also receives the text piece by piece as it is generated."""
        tokenizer, sampling = self._loaded.tokenizer, self._sampling
        ids, stream = prompt_ids(tokenizer, prompt, self._data, earlier), _Stream(tokenizer, show) if show else None
        temperature = sampling.temperature and max(sampling.temperature, 1e-6)
        distribution = Distribution(temperature, tuple(self._loaded.stop_tokens))
        seed = sampling.seed % 2**64, next(self._turn)
        new = generate_one(self._model, ids, distribution, sampling.max_new_tokens, seed, on_token=stream)
        text = answer_text(tokenizer, new)
        if stream:
            stream.catch_up(text + "\n")
        if len(new) == sampling.max_new_tokens:
            self._emit(Note(f"the answer was cut at --max-new-tokens {len(new)}", warning=True))
        return text


class Chat:
    def __init__(self, generator: Generator, system: str | None, emit: Emit) -> None:
        if system and not generator.is_multi_turn:
            message = "this model's template has no place for a system prompt"
            raise Diagnosis("bad-prompt", message, help="leave out --system")
        if not generator.is_multi_turn:
            emit(Note("this model was not trained on conversations, so it answers each line without the earlier ones"))
        self._generator = generator
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._emit = emit

    def reset(self) -> None:
        self._turns.clear()

    def reply(self, prompt: str, show: Show) -> None:
        known = len(self._turns)
        while self._turns and not self._generator.has_room(prompt, self._opening + self._turns):
            del self._turns[:2]
        if lost := known - len(self._turns):
            self._emit(Note(f"the context is full, so the {lost} oldest turns are forgotten", warning=True))
        text = self._generator.answer(prompt, self._opening + self._turns, show)
        if self._generator.is_multi_turn:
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
