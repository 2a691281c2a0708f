import subprocess
import sys

import pytest

from surefit import Config
from surefit.config import Draft, LoraAdapter, load_config

from running import refusal

CLEAN = "model:\n  name: some/model\ndata:\n  train: rows.jsonl\ntrain:\n  epochs: 2\noutput: out\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, *overrides, encoding="utf-8"):
        (tmp_path / "run.yml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "run.yml", overrides)

    return from_text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(CLEAN.replace("\n", "\r\n"), encoding=encoding) == read(CLEAN)


def test_overrides_are_yaml_and_reach_any_depth(read):
    config = read(
        CLEAN, "optimizer.lr=1e-3", "adapter.targets=[a, b]", "data.train=[x, {path: y}]", "data.train.1.path=z"
    )
    assert config.optimizer.lr == 0.001
    assert config.adapter == LoraAdapter(targets=["a", "b"])
    assert [source.path for source in config.data.train] == ["x", "z"]


def test_an_override_of_steps_replaces_the_files_epochs(read):
    train = read(CLEAN, "train.steps=5").train
    assert (train.steps, train.epochs) == (5, None)


def test_an_empty_value_is_unset_but_a_null_clip_is_off(read):
    assert read(CLEAN + "adapter:\noptimizer:\n  lr:\n") == read(CLEAN)
    assert read(CLEAN, "optimizer.clip=null").optimizer.clip == 0


def test_a_config_object_is_taken_whole(read):
    config = read(CLEAN, "adapter.type=prompt", "model.special_tokens.pad_token=<pad>")
    assert load_config(config) == config == Config(**config.model_dump())


def test_every_mistake_is_named_with_its_line(read):
    text = refusal("bad-config", read, CLEAN + "adapter:\n  droput: 0.1\n  rank: -1\nlr: 3\n")
    assert "run.yml line 9: unknown key adapter.droput; did you mean adapter.dropout?" in text
    assert "run.yml line 10: adapter.rank should be greater than 0" in text
    assert "run.yml line 11: unknown key lr; did you mean optimizer.lr?" in text


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["output=null"], "output is required"),
        (["train.steps=yes"], "should be a number"),
        (["train.steps=3", "train.epochs=1"], "epochs or steps, not both"),
        (["optimizer.lr=.nan"], "finite"),
        (["optimizer.momentum=0.9"], "adamw does not use momentum"),
        (["model.quantize=nf4"], "needs an adapter"),
        (["model=name"], "should be a section"),
        (["adapter={type: prompt, rank: 3}"], "another type of adapter"),
        (["adapter.type=ia3"], "'lora' or 'prompt'"),
        (["train.eval_every=2"], "needs data.eval"),
        (["data.stream=true"], "needs train.steps"),
        (["data.train=[a, {path: b, weight: 2}]"], "weight to every source"),
        (["parallel.engine=horovod"], "'fsdp' or 'deepspeed'"),
        (["train.steps"], "not KEY=VALUE"),
        (["output.name=x"], "not a section"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(read, overrides, cause):
    assert cause in refusal("bad-config", read, CLEAN, *overrides)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "train:\n  seed: 1\n", "train is given twice"),
        ("model:\n\tname: x\n", "line 2"),
        ("", "no settings"),
        (BOMB, "over the limit"),
        ("a: &a [*a]", "over the limit"),
        ("#" * (1 << 20) + "\n", "1 MiB"),
        ("a: !!python/object/apply:print [x]", "not valid YAML"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_refused(read, text, cause):
    assert cause in refusal("bad-config", read, text)


def test_when_the_last_of_two_keys_wins_nothing_of_the_first_is_left(tmp_path):
    (tmp_path / "run.yml").write_text("a:\n  b: 1\n  c: 2\na:\n  b: 3\n")
    draft = Draft.read(tmp_path / "run.yml", last_wins=True)
    assert draft.values == {"a": {"b": 3}}
    assert {key: place[-1] for key, place in draft.places.items()} == {("a",): "4", ("a", "b"): "5"}
    assert [(key, earlier[-1], later[-1]) for key, earlier, later in draft.repeats] == [(("a",), "1", "4")]


def test_a_mistake_is_found_before_torch_is_imported(tmp_path):
    program = (
        "import sys, surefit, surefit.cli\n"
        "try: surefit.train({})\n"
        "except surefit.Diagnosis as error: print(error.code, 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert result.stdout == "bad-config False\n"
