"""Lists axolotl's dataset types and chat templates, with the prompt texts that it trains on."""

from typing import Any, NamedTuple


class Style(NamedTuple):
    system: str
    with_input: str
    without_input: str


STYLES = {
    "instruct": Style(
        "{system}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": Style("SYSTEM: {system}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "chatml": Style(
        "<|im_start|>system\n{system}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": Style(
        "<|system|>\n{system}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
ORCA = Style(
    "### System:\n{system}\n",
    "### Human:\n{instruction}\n### Additional Context:\n{input}\n### Assistant:\n",
    "### Human:\n{instruction}\n### Assistant:\n",
)
TLDR = "USER: Summarize the following article as a TL;DR.\n{instruction}\nASSISTANT:"

# The first text opens a prompt that has an input, and the second a prompt that has none.
ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.",
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.",
)
CONCISE = (
    "Below is an instruction from a USER that describes a task, paired with an input that provides further context. "
    "The ASSISTANT writes a response that concisely and appropriately completes the request.\n\n",
    "Below is an instruction from a USER that describes a task. "
    "The ASSISTANT writes a response that appropriately and concisely completes the request.\n\n",
)


class Instruction(NamedTuple):
    style: Style
    openings: tuple[str, str] | None  # This is None if the row's own system message opens the prompt.
    columns: str = "instruction output"  # These hold the question, the answer and any system message.
    has_input: bool = True

    def settings(self) -> dict[str, Any]:
        style, names = self.style, zip(("instruction", "output", "system"), self.columns.split(), strict=False)
        first, second = (style.system.format(system=text) if text else "" for text in self.openings or ("", ""))
        prompt = {"format": first + style.with_input, "no_input_format": second + style.without_input}
        if not self.has_input:
            prompt = {"format": prompt["no_input_format"]}
        return {"prompt": prompt | ({} if self.openings else {"system_format": style.system}), "fields": dict(names)}


INSTRUCT, CHAT, NO_OPENING = STYLES["instruct"], STYLES["chat"], ("", "")
OPEN_ORCA = Instruction(ORCA, None, "question response system_prompt", False)
# These types take a style after a colon, such as alpaca:chat.
STYLED = {
    "alpaca": Instruction(INSTRUCT, ALPACA),
    "gpteacher": Instruction(INSTRUCT, ALPACA, "instruction response"),
    "oasst": Instruction(INSTRUCT, ALPACA, "INSTRUCTION RESPONSE", False),
}
INSTRUCTIONS = {
    **STYLED,
    **{f"{name}:{word}": kind._replace(style=style) for name, kind in STYLED.items() for word, style in STYLES.items()},
    "summarizetldr": Instruction(Style("", TLDR, TLDR), NO_OPENING, "article summary", False),
    "alpaca_instruct": STYLED["alpaca"],
    "alpaca_instruct.load_no_prompt": Instruction(INSTRUCT, NO_OPENING),
    "alpaca_chat": Instruction(CHAT, ALPACA),
    "alpaca_chat.load_no_prompt": Instruction(CHAT, NO_OPENING),
    "alpaca_chat.load_concise": Instruction(CHAT, CONCISE),
    "alpaca_chat.load_qa": Instruction(CHAT, CONCISE, "question answer", False),
    "alpaca_chat.load_camel_ai": Instruction(CHAT, CONCISE, "message_1 message_2", False),
    **dict.fromkeys(("alpaca_w_system", "alpaca_w_system.load_chat"), Instruction(CHAT, None)),
    "alpaca_w_system.load_instruct": Instruction(INSTRUCT, None),
    "alpaca_w_system.load_open_orca": OPEN_ORCA,
    "alpaca_w_system.load_open_orca_chatml": OPEN_ORCA._replace(style=STYLES["chatml"]),
}

# Preference types are FAMILY.VARIANT: the family gives the prompt, and the variant the question's column.
LLAMA3_TURN = "<|start_header_id|>{}<|end_header_id|>\n\n"
FAMILIES = {
    "chatml": {
        "format": STYLES["chatml"].without_input,
        "system_format": STYLES["chatml"].system,
        "answer_format": "{answer}<|im_end|>",
    },
    "llama3": {
        "format": LLAMA3_TURN.format("user") + "{instruction}<|eot_id|>" + LLAMA3_TURN.format("assistant"),
        "system_format": LLAMA3_TURN.format("system") + "{system}<|eot_id|>",
        "answer_format": "{answer}<|eot_id|>",
    },
}
VARIANTS = {
    **dict.fromkeys(("default", "argilla_chat", "prompt_pairs", "ultra")),
    **{"argilla": "instruction", "icr": "input", "intel": "question"},
}

# This maps axolotl's name for a chat template to ours.
TEMPLATES = {
    "tokenizer_default": "model",
    **dict.fromkeys(("chatml", "nemotron_h"), "chatml_bare"),
    "alpaca": "alpaca_bare",
    **dict.fromkeys(("gemma", "gemma3", "gemma3n"), "gemma"),
    **dict.fromkeys(("cohere", "aya"), "cohere"),
    **{name: name for name in ("llama3", "deepseek_v2", "exaone", "qwen3", "mistral_v1")},
    **{"mistral_v2v3": "mistral_v3", "mistral_v3_tekken": "mistral_tekken", "pixtral": "mistral_tekken"},
    **{"phi_3": "phi3", "phi_35": "phi3.5", "qwen_25": "qwen2.5", "qwen3_5": "qwen3"},
}
# These are copies of a model's own template, so that one is used if the model's name matches the pattern.
MODEL_TEMPLATES = {"gemma4": r"gemma-?4", "gemma4_unified": r"gemma-?4", "deepseek_v3": r"deepseek-?v3"}
# These are the values of `conversation` for the sharegpt type, which axolotl 0.5 removed.
CONVERSATIONS = {"vicuna_v1.1": "vicuna", "chatml": "chatml", "llama3": "llama3", "gemma": "gemma", "phi_3": "phi3"}
