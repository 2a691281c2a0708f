"""Translates ChatLLaMA's config.yaml into up to three stages: the actor, the reward model, and PPO with a critic."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surefit.compat.batch_size import MICRO_BATCH, ranks_of
from surefit.compat.chatllama.keys import KEYS, PEFT
from surefit.compat.columns import ignored_columns
from surefit.compat.key_reader import KeyReader
from surefit.compat.merger import Merger, Setting
from surefit.compat.referenced_files import merge
from surefit.config import Draft
from surefit.config.load import OVERRIDE
from surefit.config.sections import Key
from surefit.config.stages import EarlierStage, Stage, overrides_by_stage
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.training.run_folder import RunFolder

STAGES = ("actor", "reward", "rl")
EMBEDDINGS = r"(embed_tokens|embed_in|word_embeddings|wte|^shared)\.weight"
TOOL = "ChatLLaMA"
FORMATS = {"actor": "pairs", "reward": "scored", "rl": "prompts"}
READ_BY_OTHER_STAGE = "another stage reads it"


class Job:
    def __init__(self, file: Draft, overrides: Sequence[str], chosen: Sequence[str], same_scorers: bool) -> None:
        """The `overrides` name our keys. With `same_scorers`, the critic starts from the reward model."""
        self._file = file
        self._overrides = overrides
        self._chosen = chosen
        self._same_scorers = same_scorers
        actor = file.values.get("actor_config")
        self._folder = str((isinstance(actor, dict) and actor.get("model_folder")) or "./models")
        outputs = Draft({}).overridden([each for each in overrides if re.match(r"\s*output\s*=", each)])
        self._output_override = outputs.values.get("output")
        self.output = str(self._output_override or self._folder)

    def stage(self, name: str, allow_missing_files: bool) -> Merger:
        merger = Merger(Draft({}, self._file.name), first_wins=True)
        reader = KeyReader(merger, self._file, KEYS)
        merger.set_default(
            "data.chat_template", "none", TOOL, "as ChatLLaMA joins user_input and completion as they are"
        )
        merger.set_default("data.overlong", "truncate", TOOL)
        merger.set_default("data.ignore", ignored_columns(FORMATS[name]), TOOL)
        if name == "rl":
            self._rl(reader)
        else:
            self._supervised(reader, name)
        reader["actor_config.model_folder"]  # This marks the key as read, since every stage's output follows from it.
        is_alone = self._output_override and len(self._chosen) == 1
        merger.draft.put(("output",), self.output if is_alone else str(Path(self.output, name)), self._file.name)
        switch = self._distribution(reader, name)
        merger.set_default("optimizer.clip", 0.0, TOOL)
        if name == "rl" or switch:
            merger.set_default("optimizer.schedule", "constant", TOOL)
        elif not merger.get("optimizer.schedule"):
            merger.set_default("optimizer.min_lr_ratio", 0.1, TOOL)
        reader.ignore_rest(READ_BY_OTHER_STAGE)
        merge(merger, allow_missing_files)
        if not switch and merger.config.parallel.named_engine == "auto" and (ranks := ranks_of(merger.config)) > 1:
            merger.warn(f"deepspeed_enable is off, but the run still uses all {ranks} ranks")
        if name == "rl" and len(self._chosen) == 1:
            self._after_earlier(merger)
        return merger

    def _apply_overrides(self, merger: Merger, name: str) -> None:
        """An override of `objective` that names no stage applies only to RL, if there are several stages."""
        sets_objective = name == "rl" or len(self._chosen) == 1
        merger.override(
            [
                text
                for stage, text in overrides_by_stage([each.strip() for each in self._overrides], self._chosen)
                if stage == name or (stage is None and (sets_objective or not text.startswith("objective")))
            ]
        )

    def _model(self, reader: KeyReader, section: str) -> None:
        if model := reader[f"{section}.model"]:
            if re.fullmatch(r"llama-\d+B", model.value):
                hint = "name the same weights in transformers' format"
                reader.merger.unsupported(model, "Meta's own checkpoint format", hint, "model.name")
            reader.merger.add("model.name", model)

    def _actor(self, reader: KeyReader) -> None:
        """Set the model and adapter, which both the actor stage and RL train."""
        merger = reader.merger
        self._model(reader, "actor_config")
        if (enabled := reader.enabled("actor_config.peft_enable")) and (
            path := reader["actor_config.peft_config_path"]
        ):
            merger.add("adapter.type", enabled.with_value("lora"))
            try:
                KeyReader(merger, Draft.read(path.as_path(), last_wins=True), PEFT)
            except Diagnosis as unreadable:
                merger.refuse(unreadable)
            for key, value in {"rank": 8, "alpha": 8, "targets": "peft-default"}.items():
                if not merger.get(f"adapter.{key}"):
                    merger.add(f"adapter.{key}", enabled.with_value(value))
            reader.ignore("under an adapter every weight is frozen", "actor_config.froze")
        elif enabled:
            merger.bad_config(f"{enabled.as_written}, but there is no peft_config_path", enabled.place)
        reader.ignore("peft_enable is off", "actor_config.peft")

    def _freeze(self, reader: KeyReader) -> None:
        if not reader.merger.config.adapter and (frozen := reader.enabled("actor_config.froze_embeddings")):
            reader.merger.add("model.frozen", frozen.with_value([EMBEDDINGS]))

    def _supervised(self, reader: KeyReader, name: str) -> None:
        merger, section = reader.merger, f"{name}_config"
        names = "train_dataset_path validation_dataset_path max_sequence_length epochs lr checkpoint_steps"
        reader.forward(*(f"{section}.{key}" for key in names.split()))
        if name == "actor":
            self._actor(reader)
            reader.forward("actor_config.n_checkpoints_to_keep")
            merger.set_default("data.supervise", "all", TOOL)
        else:
            self._model(reader, section)
            merger.set_default("objective.type", "reward", TOOL)
            if hidden := reader["reward_config.model_head_hidden_size"]:
                merger.ignore(hidden, "the head is linear, so that it exports as a standard classifier", warns=True)
        merger.apply_defaults()
        merger.add(MICRO_BATCH, reader[f"{section}.batch_size"])
        self._apply_overrides(merger, name)
        if name == "actor":
            self._freeze(reader)

    def _rl(self, reader: KeyReader) -> None:
        merger, trainer = reader.merger, reader.with_prefix("trainer_config.")
        self._actor(reader)
        names = "examples_path actor_lr critic_lr actor_eps_clip critic_eps_clip beta_s gamma_discounted epochs"
        reader.forward(*(f"trainer_config.{key}" for key in names.split()), "actor_config.temperature")
        reader.forward("actor_config.max_sequence_length")
        merger.set_default("objective.type", "ppo", TOOL)
        merger.set_default("objective.gae_lambda", 1.0, TOOL)
        merger.apply_defaults()
        self._rollouts(merger, trainer)
        self._apply_overrides(merger, "rl")
        self._freeze(reader)
        self._lengths(reader)
        scorer = reader["reward_config.model"]
        if scorer:
            reward_model = "reward" if self._has("reward", scorer) else scorer.value
            merger.add("objective.rewards", scorer.with_value([{"model": reward_model}]))
            if merger.config.objective.reward_models == [scorer.value] and not scorer.place.startswith(OVERRIDE):
                absent = f"there is no run at {Path(self._folder, 'reward')}, which --type REWARD makes"
                merger.warn(f"{absent}, so {scorer.value} must be a reward model already")
        if critic := reader["critic_config.model"] or scorer:
            policy = merger.get("model.name")
            scorers = [*merger.config.objective.reward_models, policy.value if policy else critic.value]
            merger.add("objective.critic", critic.with_value(scorers[0] if self._same_scorers else critic.value))
        if hidden := reader["critic_config.model_head_hidden_size"]:
            merger.ignore(hidden, "the critic's head is linear, like the reward model's", warns=True)
        is_named = any(re.match(r"\s*stages\.rl\.model\.name", each) for each in self._overrides)
        if (model := merger.get("model.name")) and not is_named and self._has("actor", model):
            merger.draft.put(("model", "name"), "actor", self._file.name)

    def _rollouts(self, merger: Merger, trainer: dict[str, Setting]) -> None:
        """One of our steps covers all of ChatLLaMA's timesteps up to an update."""
        needed = ("num_episodes", "max_timesteps", "update_timesteps", "num_examples", "batch_size")
        if missing := [name for name in needed if name not in trainer]:
            merger.bad_config(f"trainer_config has no valid {' or '.join(missing)}", self._file.name)
            return
        episodes, timesteps, between, examples, minibatch = (trainer[name] for name in needed)
        prompts = examples.value * between.value
        name = f"{examples.name} x update_timesteps"
        merger.add(MICRO_BATCH, examples._replace(value=prompts, written=prompts, name=name))
        merger.add("objective.minibatches", minibatch.with_value(math.ceil(prompts / minibatch.value)))
        in_episode = timesteps.value / between.value
        merger.add("train.steps", episodes.with_value(max(1, math.floor(episodes.value * in_episode + 1e-9))))
        if saving := trainer.get("checkpoint_steps") or trainer.get("update_checkpoint"):
            merger.add("train.save_every", saving.with_value(math.ceil(saving.value * in_episode)))

    def _lengths(self, reader: KeyReader) -> None:
        """In ChatLLaMA an answer takes whatever room its prompt leaves. In surefit each has its own limit."""
        merger, most, least = reader.merger, reader["actor_config.max_tokens"], reader["actor_config.min_tokens"]
        whole = merger.config.data.max_length
        if most and isinstance(whole, int) and most.value >= whole and not merger.get("objective.max_new_tokens"):
            merger.warn(f"{most}, which leaves no room for a prompt in {whole} tokens, so {whole // 2} is used")
            most = most.with_value(whole // 2)
        merger.add("objective.max_new_tokens", most)
        answer = merger.config.objective.new_tokens
        if isinstance(whole, int) and whole > answer + 1 and not merger.is_overridden("data.max_length"):
            merger.draft.put(("data", "max_length"), whole - answer, merger.draft.place(("data", "max_length")))
        if least and least.value > answer:
            merger.warn(f"{least}, but an answer has at most {answer} tokens, so {answer} is used")
        if least:
            merger.add("objective.min_new_tokens", least.with_value(min(least.value, answer)))
        size, key = merger.config.train.batch_size, "objective.minibatches"
        if size and not merger.is_overridden(key) and merger.value(key, 1) > size:
            merger.draft.put(("objective", "minibatches"), size, merger.draft.place(("train", "batch_size")))

    def _distribution(self, reader: KeyReader, name: str) -> Setting | None:
        """Return the switch that turns DeepSpeed on. For RL that is the trainer's, the actor's or the critic's."""
        merger = reader.merger
        sections = [f"{each}_config" for each in (("trainer", "actor", "critic") if name == "rl" else (name,))]
        for section in sections:
            merger.ignore(reader[f"{section}.accelerate_enable"], "every stage uses every rank that is launched")
        on = [(section, setting) for section in sections if (setting := reader.enabled(f"{section}.deepspeed_enable"))]
        for section, switch in on:
            if path := reader[f"{section}.deepspeed_config_path"]:
                merger.add_file("parallel.deepspeed_config", path)
            else:
                merger.bad_config(f"{switch.as_written}, but there is no deepspeed_config_path", switch.place)
        if on and name == "rl":
            merger.notes.append(Note(f"{on[0][1]}, so all of RL's models are under DeepSpeed, on every rank"))
        reader.ignore("deepspeed_enable is off", *(f"{section}.deepspeed" for section in sections))
        return on[0][1] if on else None

    def _has(self, stage: str, model: Setting) -> bool:
        """Say whether RL builds on that stage: it runs first, or it has run and no override names another model."""
        run = RunFolder(Path(self._folder, stage))
        if stage in self._chosen or not run.model.is_dir():
            return stage in self._chosen
        return not model.place.startswith(OVERRIDE) or run.config().model.name == model.value

    def _after_earlier(self, merger: Merger) -> None:
        runs = {name: RunFolder(Path(self._folder, name)) for name in STAGES[:2]}
        earlier = {name: EarlierStage(run.config(), str(run.model)) for name, run in runs.items() if run.model.is_dir()}
        merger.draft = Stage(merger.draft, True, list(earlier)).after(earlier)


def joined(mergers: dict[str, Merger], output: str) -> Draft:
    """Return the stages as one config."""
    stages: dict[str, Any] = {}
    places: dict[Key, str] = {}
    for name, merger in mergers.items():
        stages[name] = {key: value for key, value in merger.draft.values.items() if key != "output"}
        places |= {("stages", name, *key): place for key, place in merger.draft.places.items()}
    return Draft({"output": output, "stages": stages}, next(iter(mergers.values())).draft.name, places)
