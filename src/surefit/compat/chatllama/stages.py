"""ChatLLaMA's config.yaml, as up to three stages: the actor, the reward model, and PPO with a critic."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surefit.compat.batch_size import MICRO, ranks_of
from surefit.compat.chatllama.keys import KEYS, PEFT
from surefit.compat.columns import unread_beside
from surefit.compat.file_paths import found, name_file
from surefit.compat.key_reader import Given
from surefit.compat.merged_settings import OVERRIDE, Claim, Ledger
from surefit.compat.referenced_files import merge
from surefit.config import Draft
from surefit.config.errors import Key
from surefit.config.stages import Earlier, Stage
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.training.run_folder import RunFolder

STAGES = ("actor", "reward", "rl")
EMBEDDINGS = r"(embed_tokens|embed_in|word_embeddings|wte|^shared)\.weight"
TOOL = "ChatLLaMA"
FORMATS = {"actor": "pairs", "reward": "scored", "rl": "prompts"}
ELSEWHERE = "another stage reads it"


class Job:
    def __init__(self, file: Draft, overrides: Sequence[str], chosen: Sequence[str], same_scorers: bool) -> None:
        """`overrides` are of our keys. With `same_scorers`, the critic starts from the reward model."""
        self._file = file
        self._overrides = overrides
        self._chosen = chosen
        self._same_scorers = same_scorers
        actor = file.values.get("actor_config")
        self._folder = str((isinstance(actor, dict) and actor.get("model_folder")) or "./models")
        outputs = Draft({}).overridden([each for each in overrides if re.match(r"\s*output\s*=", each)])
        self._own_output = outputs.values.get("output")
        self.output = str(self._own_output or self._folder)

    def stage(self, name: str, keeps_missing: bool) -> Ledger:
        ledger = Ledger(Draft({}, self._file.name), first_wins=True)
        given = Given(ledger, self._file, KEYS)
        ledger.assume("data.chat_template", "none", TOOL, "as ChatLLaMA joins user_input and completion as they are")
        ledger.assume("data.overlong", "truncate", TOOL)
        ledger.assume("data.ignore", unread_beside(FORMATS[name]), TOOL)
        if name == "rl":
            self._rl(given)
        else:
            self._supervised(given, name)
        given["actor_config.model_folder"]  # every stage's output follows from it
        is_alone = self._own_output and len(self._chosen) == 1
        ledger.draft.put(("output",), self.output if is_alone else str(Path(self.output, name)), self._file.name)
        switch = self._distribution(given, name)
        ledger.assume("optimizer.clip", 0.0, TOOL)
        if name == "rl" or switch:
            ledger.assume("optimizer.schedule", "constant", TOOL)
        elif not ledger.held("optimizer.schedule"):
            ledger.assume("optimizer.min_lr_ratio", 0.1, TOOL)
        given.close(ELSEWHERE)
        merge(ledger, keeps_missing)
        if not switch and ledger.config.parallel.named_engine == "auto" and (ranks := ranks_of(ledger.config)) > 1:
            ledger.warn(f"deepspeed_enable is off, but the run uses all {ranks} ranks all the same")
        if name == "rl" and len(self._chosen) == 1:
            self._after_earlier(ledger)
        return ledger

    def _apply_overrides(self, ledger: Ledger, name: str) -> None:
        """One that begins with stages.NAME is that stage's. Of several stages, only RL has an objective to set."""
        own = []
        for override in map(str.strip, self._overrides):
            if named := re.match(r"stages\.([^.=]*)\.(.*)", override, re.DOTALL):
                if named[1] not in self._chosen:
                    raise Diagnosis(
                        "bad-config", f"there is no stage {named[1]}", help=f"use {', '.join(self._chosen)}"
                    )
                own += [named[2]] * (named[1] == name)
            elif name == "rl" or len(self._chosen) == 1 or not override.startswith("objective"):
                own.append(override)
        ledger.override(own)

    def _model(self, given: Given, section: str) -> None:
        if model := given[f"{section}.model"]:
            if re.fullmatch(r"llama-\d+B", model.value):
                hint = "name the same weights in transformers' format"
                given.ledger.lacks(model, "Meta's own checkpoint format", hint, "model.name")
            given.ledger.claim("model.name", model)

    def _actor(self, given: Given) -> None:
        """The model that both the first stage and the last train."""
        ledger = given.ledger
        self._model(given, "actor_config")
        if (enabled := given.on("actor_config.peft_enable")) and (path := given["actor_config.peft_config_path"]):
            ledger.claim("adapter.type", enabled.giving("lora"))
            try:
                Given(ledger, Draft.read(found(path), last_wins=True), PEFT)
            except Diagnosis as unreadable:
                ledger.refuse(unreadable)
            for key, value in {"rank": 8, "alpha": 8, "targets": "peft-default"}.items():
                if not ledger.held(f"adapter.{key}"):
                    ledger.claim(f"adapter.{key}", enabled.giving(value))
            given.set_aside("under an adapter every weight is frozen", "actor_config.froze")
        elif enabled:
            ledger.refuse(
                Diagnosis("bad-config", f"{enabled.said}, and there is no peft_config_path", at=enabled.place)
            )
        given.set_aside("peft_enable is off", "actor_config.peft")

    def _freeze(self, given: Given) -> None:
        if not given.ledger.config.adapter and (frozen := given.on("actor_config.froze_embeddings")):
            given.ledger.claim("model.frozen", frozen.giving([EMBEDDINGS]))

    def _supervised(self, given: Given, name: str) -> None:
        ledger, section = given.ledger, f"{name}_config"
        names = "train_dataset_path validation_dataset_path max_sequence_length epochs lr checkpoint_steps"
        given.pass_on(*(f"{section}.{key}" for key in names.split()))
        if name == "actor":
            self._actor(given)
            given.pass_on("actor_config.n_checkpoints_to_keep")
            ledger.assume("data.supervise", "all", TOOL)
        else:
            self._model(given, section)
            ledger.assume("objective.type", "reward", TOOL)
            if hidden := given["reward_config.model_head_hidden_size"]:
                ledger.set_aside(hidden, "the head is linear, so that it exports as a standard classifier", warns=True)
        ledger.take_defaults()
        _per_rank(ledger, given[f"{section}.batch_size"])
        self._apply_overrides(ledger, name)
        if name == "actor":
            self._freeze(given)

    def _rl(self, given: Given) -> None:
        ledger, trainer = given.ledger, given.under("trainer_config.")
        self._actor(given)
        names = "examples_path actor_lr critic_lr actor_eps_clip critic_eps_clip beta_s gamma_discounted epochs"
        given.pass_on(*(f"trainer_config.{key}" for key in names.split()), "actor_config.temperature")
        given.pass_on("actor_config.max_sequence_length")
        ledger.assume("objective.type", "ppo", TOOL)
        ledger.assume("objective.gae_lambda", 1.0, TOOL)
        ledger.take_defaults()
        self._rollouts(ledger, trainer)
        self._apply_overrides(ledger, "rl")
        self._freeze(given)
        self._lengths(given)
        scorer = given["reward_config.model"]
        if scorer:
            ledger.claim(
                "objective.rewards",
                scorer.giving([{"model": "reward" if self._has("reward", scorer) else scorer.value}]),
            )
            if ledger.config.objective.reward_models == [scorer.value] and not scorer.place.startswith(OVERRIDE):
                absent = f"there is no run at {Path(self._folder, 'reward')}, which --type REWARD makes"
                ledger.warn(f"{absent}, so {scorer.value} must be a reward model already")
        if critic := given["critic_config.model"] or scorer:
            policy = ledger.held("model.name")
            scorers = [*ledger.config.objective.reward_models, policy.value if policy else critic.value]
            ledger.claim("objective.critic", critic.giving(scorers[0] if self._same_scorers else critic.value))
        if hidden := given["critic_config.model_head_hidden_size"]:
            ledger.set_aside(hidden, "the head is linear, as the reward model's is", warns=True)
        is_named = any(re.match(r"\s*stages\.rl\.model\.name", each) for each in self._overrides)
        if (model := ledger.held("model.name")) and not is_named and self._has("actor", model):
            ledger.draft.put(("model", "name"), "actor", self._file.name)

    def _rollouts(self, ledger: Ledger, trainer: dict[str, Claim]) -> None:
        """A step is all the timesteps up to an update."""
        needed = ("num_episodes", "max_timesteps", "update_timesteps", "num_examples", "batch_size")
        if missing := [name for name in needed if name not in trainer]:
            ledger.refuse(
                Diagnosis("bad-config", f"trainer_config has no sound {' or '.join(missing)}", at=self._file.name)
            )
            return
        episodes, timesteps, between, examples, minibatch = (trainer[name] for name in needed)
        prompts = examples.value * between.value
        _per_rank(ledger, examples._replace(value=prompts, written=prompts, name=f"{examples.name} x update_timesteps"))
        ledger.claim("objective.minibatches", minibatch.giving(math.ceil(prompts / minibatch.value)))
        in_episode = timesteps.value / between.value
        ledger.claim("train.steps", episodes.giving(max(1, math.floor(episodes.value * in_episode + 1e-9))))
        if saving := trainer.get("checkpoint_steps") or trainer.get("update_checkpoint"):
            ledger.claim("train.save_every", saving.giving(math.ceil(saving.value * in_episode)))

    def _lengths(self, given: Given) -> None:
        """There an answer takes whatever room its prompt leaves. Here each has a limit of its own."""
        ledger, most, least = given.ledger, given["actor_config.max_tokens"], given["actor_config.min_tokens"]
        whole = ledger.config.data.max_length
        if most and isinstance(whole, int) and most.value >= whole and not ledger.held("objective.max_new_tokens"):
            ledger.warn(f"{most}, which leaves a prompt no room in {whole} tokens, so an answer has up to {whole // 2}")
            most = most.giving(whole // 2)
        if most:
            ledger.claim("objective.max_new_tokens", most)
        answer = ledger.config.objective.new_tokens
        if isinstance(whole, int) and whole > answer + 1 and not ledger.is_overridden("data.max_length"):
            ledger.draft.put(("data", "max_length"), whole - answer, ledger.draft.place(("data", "max_length")))
        if least and least.value > answer:
            ledger.warn(f"{least}, but an answer has at most {answer} tokens, and that is used")
        if least:
            ledger.claim("objective.min_new_tokens", least.giving(min(least.value, answer)))
        size = ledger.config.train.batch_size
        if (
            size
            and not ledger.is_overridden("objective.minibatches")
            and ledger.value("objective.minibatches", 1) > size
        ):
            ledger.draft.put(("objective", "minibatches"), size, ledger.draft.place(("train", "batch_size")))

    def _distribution(self, given: Given, name: str) -> Claim | None:
        """The switch that brings a DeepSpeed file. RL has the actor's, unless one of its own models' is on."""
        ledger = given.ledger
        sections = [f"{each}_config" for each in (("trainer", "actor", "critic") if name == "rl" else (name,))]
        for section in sections:
            ledger.set_aside(given[f"{section}.accelerate_enable"], "every stage uses every rank that is launched")
        on = [(section, claim) for section in sections if (claim := given.on(f"{section}.deepspeed_enable"))]
        for section, switch in on:
            if path := given[f"{section}.deepspeed_config_path"]:
                name_file(ledger, "parallel.deepspeed_config", path)
            else:
                ledger.refuse(
                    Diagnosis("bad-config", f"{switch.said}, and there is no deepspeed_config_path", at=switch.place)
                )
        if on and name == "rl":
            ledger.notes.append(Note(f"{on[0][1]}, so all of RL's models are under DeepSpeed, on every rank"))
        given.set_aside("deepspeed_enable is off", *(f"{section}.deepspeed" for section in sections))
        return on[0][1] if on else None

    def _has(self, stage: str, model: Claim) -> bool:
        """Whether RL builds on that stage: it runs first, or has run, and no override names another model."""
        run = RunFolder(Path(self._folder, stage))
        if stage in self._chosen or not run.model.is_dir():
            return stage in self._chosen
        return not model.place.startswith(OVERRIDE) or run.config().model.name == model.value

    def _after_earlier(self, ledger: Ledger) -> None:
        runs = {name: RunFolder(Path(self._folder, name)) for name in STAGES[:2]}
        earlier = {name: Earlier(run.config(), str(run.model)) for name, run in runs.items() if run.model.is_dir()}
        ledger.draft = Stage(ledger.draft, True, list(earlier)).after(earlier)


def _per_rank(ledger: Ledger, batch: Claim | None) -> None:
    if batch:
        ledger.claim(MICRO, batch)


def joined(ledgers: dict[str, Ledger], output: str) -> Draft:
    """As one config with stages."""
    stages: dict[str, Any] = {}
    places: dict[Key, str] = {}
    for name, ledger in ledgers.items():
        stages[name] = {key: value for key, value in ledger.draft.values.items() if key != "output"}
        places |= {("stages", name, *key): place for key, place in ledger.draft.places.items()}
    return Draft({"output": output, "stages": stages}, next(iter(ledgers.values())).draft.name, places)
