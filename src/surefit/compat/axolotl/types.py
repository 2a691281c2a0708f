"""One entry of axolotl's datasets: from its type to the keys that say how a source is read."""

import re
from collections.abc import Sequence
from typing import Any

from surefit.compat.axolotl import prompts
from surefit.compat.axolotl.ignored import AxolotlKeys
from surefit.compat.axolotl.keys import CUSTOM_TYPE
from surefit.compat.key_reader import Given
from surefit.compat.merged_settings import Claim
from surefit.config import Draft
from surefit.config.data import placeholders
from surefit.core.diagnoses import Diagnosis, nearest
from surefit.data.formats.conversations import REASONING_KEYS, ROLES

Settings = dict[str, Any]  # a source's keys
OWN_PREFERENCE_TYPES = ("zephyr", "user_defined", "ebft", "chat_template", "bradley_terry", *prompts.FAMILIES)
SHAREGPT = r"sharegpt(_simple)?(:chat|\.load_(role|guanaco|ultrachat))?"
GRPO_OPTIONS = ("trl.chat_template_kwargs", "chat_template_kwargs")
NO_TYPE = "or give data.train, with data.prompt or data.chat_template, on the command line"


class Entry:
    def __init__(self, job: Given, own: Given, file: Draft, role: str) -> None:
        self._job = job
        self._own = own
        self._file = file
        self._role = role  # data.train or data.eval
        self._ledger = job.ledger

    def supervised(self, default_type: str) -> Settings:
        own, kind = self._own, self._own.value("type", default_type)
        if isinstance(kind, dict):
            return self._instruction(self._custom_instruction())
        kind = kind.removesuffix(".load")
        if kind == "alpaca_chat" and own.value("conversation") in prompts.STYLES:
            kind = f"alpaca:{own.value('conversation')}"
        if kind in prompts.INSTRUCTIONS:
            return self._instruction(prompts.INSTRUCTIONS[kind].settings())
        if kind in ("completion", "pretrain"):
            column = own.first(*(("field", "text_column") if kind == "completion" else ("text_column", "field")))
            return {"format": "text", "fields": {"text": column.value} if column else {}}
        if kind == "input_output":
            return {"format": "segments"} | self._on_inputs()
        if kind == "chat_template":
            return self._chat() | self._template()
        if re.fullmatch(SHAREGPT, kind):
            return self._chat() | self._sharegpt()
        return self._unknown() if kind else {"format": "tokens"}

    def judged(self, method: str) -> Settings:
        """Pairs, scored rows or prompts."""
        own, kind = self._own, self._own.value("type", "passthrough")
        if isinstance(kind, dict):
            return self._custom_preference()
        name = kind.removeprefix("bradley_terry.") if method == "reward" else kind
        family, _, variant = name.removeprefix("orpo.").partition(".")
        named = (("source", "field_messages"), ("chosen", "field_chosen"), ("rejected", "field_rejected"))
        if family == "chat_template":
            fields = {"source": "input"} if method == "reward" else {}
            fields |= {field: claim.value for field, key in named if (claim := own[key])}
            reads_own = method == "reward"  # for the others, axolotl's schema drops a dataset's template
            return {"fields": fields} | self._turns() | self._template(reads_own, options=())
        if family in prompts.FAMILIES and (variant or "default") in prompts.VARIANTS:
            fields = {"source": column} if (column := prompts.VARIANTS[variant or "default"]) else {}
            fields |= {"source": "completion"} if (method, variant) == ("kto", "argilla_chat") else {}
            return {"prompt": prompts.FAMILIES[family], "fields": fields}
        if family in OWN_PREFERENCE_TYPES or (family != "passthrough" and (not variant or method == "reward")):
            return self._unknown()
        settings = {} if family == "passthrough" else {"transform": ":".join(kind.rsplit(".", 1)) + "()"}
        template = self._template(reads_own=False, options=GRPO_OPTIONS) if method == "grpo" else {}
        if template.get("chat_template", "model") != "model":
            return settings | template
        return settings | template | {"chat_template": "none"}  # text is bare, and messages are in the model's own

    def _unknown(self) -> Settings:
        kind = self._own["type"]
        assert kind
        known = [*prompts.INSTRUCTIONS, "completion", "pretrain", "input_output", "chat_template", "sharegpt"]
        known += [f"{family}.{variant}" for family in prompts.FAMILIES for variant in prompts.VARIANTS]
        match = nearest(kind.value, set(known) - {kind.value})
        hint = f"did you mean {match}? " * bool(match) + f"`surefit convert --page` lists the types\n{NO_TYPE}"
        self._ledger.lacks(kind, f"the dataset type {kind.value}", hint, self._role)
        return {}

    def _on_inputs(self, meaning: Any = "all") -> Settings:
        return {"supervise": meaning} if self._job.on("train_on_inputs") else {}

    def _instruction(self, settings: Settings) -> Settings:
        return {"format": "alpaca"} | settings | self._on_inputs()

    def _custom(self) -> Given:
        kind = self._own["type"]
        assert kind
        return AxolotlKeys(self._ledger, self._file, CUSTOM_TYPE, tuple(kind.name.split(".")), kind.value)

    def _custom_instruction(self) -> Settings:
        custom = self._custom()
        if (asked := custom["format"]) and not custom["no_input_format"] and "{input}" not in asked.value:
            self._ledger.warn(
                f"{asked}, but as in axolotl, rows with no input follow no_input_format, which is not set"
            )
        prompt = {
            "format": custom.value("format", "{instruction} {input} "),
            "no_input_format": custom.value("no_input_format", "{instruction} "),
            "system_format": custom.value("system_format", "{system}"),
        }
        if asked and not custom["field_input"] and _is_unusable(asked.value):
            self._ledger.set_aside(
                asked, "axolotl can fill in only {instruction} and {input}, so no row follows it", True
            )
            prompt["format"] = prompt.pop("no_input_format")
        elif prompt["format"] == prompt["no_input_format"]:  # so no row's input is read
            del prompt["no_input_format"]
        if self._own.value("type").get("system_format") == "":
            del prompt["system_format"]
        fields = {
            name: column
            for name in ("instruction", "input", "output", "system")
            if (name != "input" or "no_input_format" in prompt) and (column := custom.value(f"field_{name}"))
        }
        system = custom.value("system_prompt") if "system_format" in prompt else None
        settings = {"prompt": prompt, "fields": fields, "system": system}
        custom.close("this type's formats have no place for it")
        return settings

    def _custom_preference(self) -> Settings:
        custom = self._custom()
        names = {"source": "prompt", "target": "completion", "score": "label"} | {
            name: name for name in ("system", "chosen", "rejected")
        }
        fields = {ours: column for ours, theirs in names.items() if (column := custom.value(f"field_{theirs}"))}
        asked = custom.value("prompt_format", "{prompt}").replace("{prompt}", "{instruction}")
        prompt = {"format": asked}
        if "{system}" in asked:  # its text is there whether or not a row has a system column
            before, _, after = asked.partition("{system}")
            prompt = {"format": after, "system_format": before + "{system}"}
        else:
            fields.pop("system", None)
        sides = [(side, claim) for side in ("chosen", "rejected", "completion") if (claim := custom[f"{side}_format"])]
        answers = {claim.value.replace(f"{{{side}}}", "{answer}") for side, claim in sides}
        if len(answers) > 1:
            self._ledger.lacks(
                sides[0][1], "different formats for chosen and rejected answers", "make them alike", self._role
            )
        custom.close("it is for instruction data")
        return {"prompt": prompt | {"answer_format": min(answers, default="{answer}")}, "fields": fields}

    def _chat(self) -> Settings:
        own, settings = self._own, self._turns()
        settings["format"] = "chat"
        named = {
            "messages": own.first("field_messages", "field"),
            "tools": own["field_tools"],
            "system": own["field_system"],
        }
        settings["fields"] = {field: claim.value for field, claim in named.items() if claim}
        if listed := own["roles_to_train"]:
            speakers = ROLES | settings.get("turns", {}).get("roles", {})
            roles = sorted({speakers[role] for role in listed.value if role in speakers})  # no other has a turn
            if "assistant" not in roles:
                self._ledger.lacks(listed, "training without the assistant's turns", "add assistant", self._role)
            elif roles != ["assistant"]:
                settings["supervise"] = roles
        if (ends := own.first("train_on_eot", "train_on_eos")) and ends.value == "none":
            self._ledger.lacks(
                ends, "training that never teaches the model to stop", "use turn, last or all", self._role
            )
        elif ends and ends.value != "turn":
            settings["supervise_ends"] = ends.value
        return settings | self._on_inputs(["system", "user", "assistant", "tool"])

    def _turns(self) -> Settings:
        """Only what is not read anyway."""
        own = self._own
        mapped = own.value("message_property_mappings", {})
        names = {
            "role": own.value("message_field_role") or mapped.get("role"),
            "content": own.value("message_field_content") or mapped.get("content"),
            "reasoning": own.value("field_thinking") or next(filter(None, map(mapped.get, REASONING_KEYS)), None),
            "train": own.value("message_field_training"),
        }
        usual = {("role", "role"), ("role", "from"), ("content", "content"), ("content", "value")}
        usual |= {("reasoning", name) for name in REASONING_KEYS}
        turns: Settings = {key: name for key, name in names.items() if name and (key, name) not in usual}
        if further := {
            key: name for key, name in mapped.items() if key != name and key not in ("role", "content", *REASONING_KEYS)
        }:
            mappings = own["message_property_mappings"]
            assert mappings
            self._ledger.lacks(
                mappings, f"another name for a turn's {min(further)}", "rename it in the data", self._role
            )
        listed = own.value("roles", {}) | {
            role: [name]
            for role, key in (("user", "field_human"), ("assistant", "field_model"))
            if (name := own.value(key))
        }
        ours = ROLES | {"input": "user", "output": "assistant"}  # the last two as the sharegpt type calls them
        speakers = {name: ours.get(role, role) for role, names in listed.items() for name in names}
        turns["roles"] = {name: role for name, role in speakers.items() if ROLES.get(name.lower()) != role}
        turns["drop_system"] = own.value("drop_system_message")
        return {"turns": kept} if (kept := {key: value for key, value in turns.items() if value}) else {}

    def _template(self, reads_own: bool = True, options: Sequence[str] = ("chat_template_kwargs",)) -> Settings:
        """`options` are the keys whose variables the template gets for this type."""
        own, job = self._own["chat_template"], self._job
        is_jobs = not own or (
            own.value.startswith("tokenizer_default") and (job["chat_template"] or job["chat_template_jinja"])
        )
        owner = self._own if reads_own and not is_jobs else job  # whose template the tokenizer has been given by then
        if own and not reads_own and own.value != job.value("chat_template", "tokenizer_default"):
            self._ledger.set_aside(own, "under rl axolotl reads only the chat_template at the top of the file", True)
        if owner is job and (unread := self._own["chat_template_jinja"]):
            self._ledger.set_aside(unread, "axolotl reads it only under SFT, beside chat_template: jinja", warns=True)
        named, jinja = owner["chat_template"], owner["chat_template_jinja"]
        variables = job.first(*options)
        settings = {"template_options": variables.value} if variables else {}
        if jinja and (not named or named.value == "jinja"):
            return settings | {"chat_template": jinja.value}
        self._ledger.set_aside(jinja, "chat_template names another")
        if not named:
            return settings | {"chat_template": "model"}
        if named.value == "jinja":
            fault = Diagnosis("bad-config", f"{named.said}, but there is no chat_template_jinja", at=named.place)
            self._ledger.refuse(fault, "data.chat_template")
            return settings
        fallback = named.value.removeprefix("tokenizer_default_fallback_")
        family = prompts.MODELS_OWN.get(fallback)
        if family and re.search(family, str(self._file.values.get("base_model")), re.IGNORECASE):
            return settings | {"chat_template": "model"}
        name = self._known(named, fallback, prompts.TEMPLATES)
        return settings | {"chat_template": name and "model or " * (fallback != named.value) + name}

    def _sharegpt(self) -> Settings:
        named, kind = self._own["conversation"], self._own["type"]
        assert kind
        if not named and self._file.values.get("chat_template") in ("chatml", "llama3"):
            named = self._job["chat_template"]
        name = self._known(named or kind, named.value if named else "vicuna_v1.1", prompts.CONVERSATIONS)
        usual = "You are a helpful assistant." if name in ("chatml", "llama3") else None
        return {"chat_template": name, "system": usual and self._job.value("default_system_message", usual)}

    def _known(self, claim: Claim, name: str, names: dict[str, str]) -> str | None:
        if name not in names:
            hint = f"use {', '.join(names)}\nor give data.chat_template=model if it is the model's own, or =FILE.jinja"
            self._ledger.lacks(claim, f"the chat template {name}", hint, "data.chat_template")
        return names.get(name)


def _is_unusable(format: str) -> bool:
    try:
        return not set(placeholders(format)) <= {"instruction", "input"}
    except ValueError:  # a brace that is not doubled
        return True
