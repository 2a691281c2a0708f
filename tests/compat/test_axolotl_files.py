"""axolotl's own example files."""

import pytest
import yaml

from surefit.compat import convert
from surefit.compat.yaml_output import as_yaml
from surefit.config import Draft
from surefit.training.run_folder import RunFolder

import aligning
import tiny
from running import SHARED, assert_same_run, metrics, needs_shared, refusal, train, weights, write_rows

pytestmark = needs_shared

FILES = SHARED.parent / "configs" / "axolotl"
REFUSED = {
    "alst__llama3-8b-deepspeed-alst": "context parallelism",
    "distributed-parallel__qwen3-8b-fsdp-tp-cp": "tensor parallelism",
    "falcon-e__falcon-e-3b-dpo": "BitNet",
    "llama-2__gptq-lora": "GPTQ",
    "llama-2__loftq": "LoftQ",
    "llama-2__relora": "ReLoRA",
    "llama-3__3b-qat-fsdp2": "QAT",
    "llama-3__qlora-1b-gdpo": "GDPO",
    "nemo_gym__nemo_gym_sudoku": "the nemo_gym plugin",
    "qwen2__prm": "process reward models",
}
# Each with its architecture, and the kind of its rows.
TRAINED = [
    ("LiquidAI__lfm2-350m-fft", "lfm2", "chat"),
    ("cerebras__qlora", "gpt2", "alpaca"),
    ("cohere__command-r-7b-qlora", "cohere2", "chat"),
    ("falcon__config-7b-lora", "falcon", "alpaca"),
    ("gemma2__reward-model", "gemma2", "pairs"),
    ("gemma3__gemma-3-270m-qlora", "gemma3_text", "chat"),
    ("gpt-oss__gpt-oss-20b-sft-lora-singlegpu", "gpt_oss", "chat"),
    ("gptj__qlora", "gptj", "alpaca"),
    ("grpo_code__r1_acecode", "qwen2", "prompts"),
    ("llama-3__qlora-1b-kto", "llama", "scored"),
    ("llama-3__lora-1b-deduplicate-dpo", "llama", "pairs"),
    ("mamba__config", "mamba", "alpaca"),
    ("mistral__mixtral-mixtral", "mixtral", "alpaca"),
    ("mistral__orpo-mistral-qlora-orpo", "mistral", "pairs"),
    ("olmo3__olmo3-7b-qlora", "olmo3", "chat"),
    ("phi__phi3-ft-fsdp", "phi3", "alpaca"),
    ("pythia__lora", "gpt_neox", "alpaca"),
    ("qwen2__adamw-pretrain-fsdp2", "qwen2", "text"),
    ("qwen3__32b-qlora", "qwen3", "chat"),
    ("stablelm-2__1.6b-fft", "stablelm", "alpaca"),
    ("deepseek-v2__fft-fsdp-16b", "deepseek_v2", "alpaca"),
    ("granite4__granite-4.0-tiny-fft", "granitemoehybrid", "chat"),
    ("jamba__qlora_deepspeed", "jamba", "alpaca"),
    ("gpt-oss__gpt-oss-20b-fft-deepspeed-zero3", "gpt_oss", "chat"),
    ("mistral__dpo-mistral-dpo-qlora", "mistral", "pairs"),
    ("openllama-3b__config", "llama", "alpaca"),
    ("qwen3__reward-model", "qwen3", "pairs"),
    ("qwen3__qlora-fsdp", "qwen3", "alpaca"),
    ("streaming__sft", "llama", "alpaca"),
]
GRPO_CODE = """
def axolotl_acecode_transform(cfg, *args, **kwargs):
    def transform(example, tokenizer=None):
        return {"prompt": [{"role": "user", "content": example["task"]}], "answers": [example["task"]]}
    return transform, {"remove_columns": ["task"]}

def soft_format_reward_func(completions, answers, **kwargs):
    return [completion[0]["content"].count("e") for completion in completions]

code_execution_reward_func = answer_execution_reward_func = soft_format_reward_func
"""


def text_of(name, *overrides):
    return as_yaml(convert(Draft.read(FILES / f"{name}.yml"), overrides), is_fragment=False)


def test_every_file_converts_or_is_refused_for_a_named_feature():
    names = [file.stem for file in FILES.glob("*.yml")]
    for name in names:
        if name in REFUSED:
            assert REFUSED[name] in refusal("unsupported", text_of, name)
        else:
            text = text_of(name)
            Draft(yaml.safe_load(text)).validate()
            written = yaml.safe_load((FILES / f"{name}.yml").read_text())
            assert [key for key, value in written.items() if value not in (None, "") and f": {key}" not in text] == []
    assert len(names) - len(REFUSED) >= 50


def rows_of(kind):
    rows = [(row["instruction"], row["output"]) for row in tiny.orders()[:40]]
    return {
        "alpaca": tiny.orders()[:40],
        "chat": [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in rows],
        "pairs": aligning.pairs(),
        "scored": [{"prompt": q, "completion": a[: 20 + n], "label": bool(n % 2)} for n, (q, a) in enumerate(rows)],
        "prompts": [{"task": q} for q, _ in rows],
        "text": [{"text": (q + a) * 3} for q, a in rows],
    }[kind]


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    """The model, the data and the length."""
    monkeypatch.chdir(tmp_path)

    def of(name, architecture, kind):
        base = tiny.save(architecture, tmp_path / "base")
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
        tokenizer.save_pretrained(base)
        own = [f"model.name={base}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows_of(kind))}"]
        if kind == "prompts":
            (tmp_path / "grpo_code.py").write_text(GRPO_CODE)
            own += ["objective.max_new_tokens=6"]
        return [*own, "model.tokenizer=null", "train.steps=2", "data.max_length=256", "output=run"]

    return of


@pytest.mark.slow
@pytest.mark.parametrize(("name", "architecture", "kind"), TRAINED)
def test_two_steps_on_a_tiny_model_of_its_architecture(overrides, ranks, name, architecture, kind, tmp_path):
    own = [*overrides(name, architecture, kind), f"output={tmp_path / 'run'}"]
    is_sharded = "engine:" in text_of(name, *own)
    (ranks(2).train if is_sharded else train)(FILES / f"{name}.yml", *own, *["parallel.processes=2"] * is_sharded)
    assert len(metrics("run", "loss")) == 2
    assert all(metrics("run", "grad_norm")) and weights("run")


@pytest.mark.slow
@pytest.mark.parametrize("case", [TRAINED[2], TRAINED[10]])
def test_the_converted_config_trains_to_the_same_numbers(overrides, tmp_path, case):
    own = overrides(*case)
    (tmp_path / "ours.yml").write_text(text_of(case[0], *own))
    train(FILES / f"{case[0]}.yml", *own)
    train("ours.yml", "output=converted")
    assert_same_run("run", "converted")
    assert RunFolder("run").config() == RunFolder("converted").config().with_values(output="run")
