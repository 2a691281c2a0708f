"""A finished model that answers: one prompt, or a conversation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.data.formats.conversations import Message
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.prompts import answer, answer_text, prompt_ids, takes_turns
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
        torch.manual_seed(sampling.seed)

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
        trained, limit = self._trained, self._sampling.max_new_tokens
        ids, stops = prompt_ids(trained.tokenizer, prompt, self._data, earlier), trained.stop_tokens
        stream = show and _Stream(lambda new: answer_text(trained.tokenizer, [n for n in new if n not in stops]), show)
        model = trained.network, trained.architecture, trained.hardware
        new = answer(*model, ids, stops, limit, self._sampling.temperature, streamer=stream)
        if len(new) == limit:
            self._emit(Note(f"the answer was cut at --max-new-tokens {limit}", warning=True))
        return answer_text(trained.tokenizer, new)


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
    """What `generate` takes as a streamer. It is given the prompt first."""

    def __init__(self, decode: Callable[[list[int]], str], show: Show) -> None:
        self._decode = decode
        self._show = show
        self._ids: list[int] | None = None
        self._shown = 0

    def put(self, tokens: torch.Tensor) -> None:
        self._ids = [] if self._ids is None else self._ids + tokens.flatten().tolist()
        self._catch_up(self._decode(self._ids).rstrip("\ufffd"))  # half of a character may yet be completed

    def end(self) -> None:
        self._catch_up(self._decode(self._ids or []))
        self._show("\n")

    def _catch_up(self, text: str) -> None:
        self._show(text[self._shown :])
        self._shown = max(self._shown, len(text))
