"""A reward that is a sequence classifier. It reads answers as text, through a tokenizer of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from surefit.config import Reward
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Event, Note
from surefit.data.examples import Example
from surefit.data.formats.conversations import Conversation
from surefit.data.places import BadRow
from surefit.data.tokenization.chat_template import ChatTemplate
from surefit.distributed.parallel_map import parallel_map
from surefit.models.fastpath.proofs import PROBE_TEXT, probes, prove_fast_path
from surefit.models.load import weights_digest
from surefit.models.saved_model import is_adapter, load_saved_model
from surefit.models.score_model import ScoreModel
from surefit.models.sharded_loading import ShardedLoader
from surefit.objectives.base import Setting
from surefit.objectives.rl.rollouts import Trajectory


class ModelReward:
    """Where the policy's weights are sharded, so are these."""

    def __init__(self, reward: Reward, setting: Setting) -> None:
        assert reward.model
        located, site, emit = setting.others[reward.model], setting.engine.site, setting.reporter.emit
        self.name = Path(reward.model).name
        self._spec, self._setting, self._site = reward.model, setting, site
        self._loader = ShardedLoader(site.world, site.parallel.splits_weights, on_host=site.parallel.offload == "all")
        trained = load_saved_model(
            located.name, located.weights, site.hardware, site.hardware.dtype, emit, self._loader
        )
        own = [located.weights.with_values(name=located.name, revision=None)] * is_adapter(located.name)
        self.digest = "".join(map(weights_digest, [located.weights, *own]))
        site.world.require_same("their rewards", {self._spec: self.digest}, "give every machine the same model")
        virtual = getattr(getattr(trained.network, "active_peft_config", None), "num_virtual_tokens", 0)
        self._model = ScoreModel(trained.network.requires_grad_(False), trained.architecture, site.hardware, virtual)
        self._tokenizer = tokenizer = trained.tokenizer
        self._template = ChatTemplate.of(tokenizer, setting.config.data.day)
        self._limit = trained.architecture.natural_length(tokenizer) - virtual
        self._label = label_of(reward, trained.architecture.config.id2label)
        self._has_warned = False
        ids = np.array(tokenizer.encode(PROBE_TEXT), np.int32)
        with self._loader.runnable(self._model):
            examples = probes([Example(ids, ids, setting.probes[0].place)], padding=-1)
            prove_fast_path(self._model, examples, site.world, lambda note: emit(_about(self._spec, note)))
        reads = "in its chat template" if self._template else "after their prompts"
        gives = "its score" if self._label is None else f"the probability of {reward.label}"
        emit(Note(f"reward: {self._spec} reads answers {reads}, and gives {gives}"))

    def __call__(self, groups: list[list[Trajectory]]) -> list[list[float | None]]:
        rollouts = [rollout for group in groups for rollout in group]
        distinct: dict[int, Example] = {}
        texts = [distinct.setdefault(text.key, text) for text in map(self._encoded, rollouts)]
        with torch.no_grad(), self._loader.runnable(self._model):
            found = parallel_map(self._site, list(distinct.values()), self._cut, self._scores, self._loader.enabled)
        scores = dict(zip(distinct, found, strict=True))
        if bad := next((text for text in texts if not math.isfinite(scores[text.key])), None):
            hint = "look at its weights; in fp16, set train.precision to bf16 or fp32"
            message = f"{self._spec} gave a score of {scores[bad.key]}"
            raise self._site.hardware.overflowed(Diagnosis("bad-reward", message, at=str(bad.place), help=hint))
        in_order = iter(texts)
        return [[scores[next(in_order).key] for _ in group] for group in groups]

    def _cut(self, texts: Sequence[Example]) -> list[list[Example]]:
        return self._setting.budget_for(self._model).cut(texts)

    def _scores(self, batch: list[Example]) -> list[float]:
        logits = self._model(batch)
        return (logits[:, 0] if self._label is None else logits.softmax(1)[:, self._label]).tolist()

    def _encoded(self, rollout: Trajectory) -> Example:
        prompt = rollout.prompt.prompt
        if self._template:
            try:
                text = _rendered(self._template, rollout)
            except BadRow as bad:
                raise Diagnosis("bad-reward", f"{self._spec}: {bad.message}", at=str(rollout.place)) from bad
        elif isinstance(prompt, str):
            text = prompt + " " * rollout.prompt.encoder_decoder + rollout.text
        else:
            text = "\n\n".join([*(message["content"] for message in prompt), rollout.text])
        ids = self._tokenizer.encode(text, add_special_tokens=not self._template, verbose=False)
        while len(ids) > 1 and ids[-1] == self._model.architecture.text.pad_token_id:
            ids.pop()  # a classifier was trained to read its score before that token
        if len(ids) > self._limit:
            if not self._has_warned:
                self._has_warned = True
                text = f"{self._spec} reads {self._limit} tokens, so it misses the start of longer texts"
                self._setting.reporter.warn(f"{text}; the first is an answer to {rollout.place}, with {len(ids)}")
            ids = ids[:1] + ids[1 - self._limit :]
        return Example(np.array(ids, np.int32), np.array(ids, np.int32), rollout.place)


def _rendered(template: ChatTemplate, rollout: Trajectory) -> str:
    """As training a reward model on that row would write it."""
    messages = template.with_inputs_placed([*rollout.prompt.turns, {"role": "assistant", "content": rollout.text}])
    template, fitted = template.fitted_to(Conversation(messages, rollout.prompt.context.get("tools", [])))
    return template.render(fitted.messages, fitted.tools)


def _about(name: str, note: Event) -> Event:
    return replace(note, text=f"reward {name}: {note.text}") if isinstance(note, Note) else note


def label_of(reward: Reward, labels: dict[int, str]) -> int | None:
    """None for a model that gives one score."""
    if len(labels) == 1 and not reward.label:
        return None
    matches = [number for number, name in labels.items() if (reward.label or "").lower() in (name.lower(), str(number))]
    if len(labels) > 1 and matches:
        return matches[0]
    if len(labels) == 1:
        raise Diagnosis("bad-reward", f"{reward.model} gives one score, and has no labels", help="remove its label")
    message = (
        f"{reward.model} has no label {reward.label}" if reward.label else f"{reward.model} has {len(labels)} labels"
    )
    hint = f"name the one to reward, as {{model: {reward.model}, label: {labels[max(labels)]}}}"
    raise Diagnosis("bad-reward", message, saw=", ".join(labels.values())[:300], help=hint)
