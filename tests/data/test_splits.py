"""Every row is trained on, held out, or counted with its reason, exactly once."""

import os
import re
from collections import Counter

import datasets
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from surefit import Diagnosis

from running import Heard, command, prepared, refusal, write_rows

KINDS = ["plain", "plain", "plain", "repeat", "empty", "long", "dialogue"]


def row(kind, number):
    turns = {"repeat": ["0", "a"], "empty": [f"{number}", ""], "long": [f"{number}", "~" * 90]}
    texts = turns.get(kind, [f"{number}", "a", *["b", f"{number}"] * (kind == "dialogue")])
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(
    files=st.lists(st.lists(st.sampled_from(KINDS), min_size=4, max_size=14), min_size=1, max_size=2),
    kind=st.sampled_from(["llama", "t5"]),  # the second makes an example of each answer
    deduplicate=st.booleans(),
    share=st.sampled_from([None, 0.25, 0.5, 2]),
    overlong=st.sampled_from(["auto", "drop", "truncate"]),
    first=st.integers(0, 2),
    seed=st.integers(0, 3),
)
@example([["repeat"] * 3 + ["plain"] * 3], "llama", True, 0.25, "auto", 0, 0)
def test_each_row_has_one_fate(config, model, tmp_path, files, kind, deduplicate, share, overlong, first, seed):
    paths = [
        write_rows(tmp_path / f"{at}.jsonl", [row(each, 100 * at + n + 1) for n, each in enumerate(kinds)])
        for at, kinds in enumerate(files)
    ]
    data = {"train": [{"path": path, "split": f"train[{first}:]"} for path in paths], "chat_template": "vicuna"}
    data |= {"system": "s", "deduplicate": deduplicate, "eval_share": share, "overlong": overlong}
    data |= {"max_length": 80, "bad_rows": "drop"}
    expected, has_repeated = {path: {} for path in paths}, False
    for path, kinds in zip(paths, files, strict=True):
        for line, each in list(enumerate(kinds, 1))[first:]:
            is_lost = {"empty": True, "long": overlong != "truncate", "repeat": deduplicate and has_repeated}.get(each)
            expected[path][line] = (
                {"empty": "unusable", "long": "too long", "repeat": "repeated"}[each] if is_lost else ""
            )
            has_repeated |= each == "repeat"
    try:
        corpus = prepared(config | {"data": data}, f"model.name={model(kind)}", f"train.seed={seed}").corpus
    except Diagnosis as refused:
        assert refused.code == "no-examples"
        assert min(list(fates.values()).count("") for fates in expected.values()) <= (3 if share else 0)
        return
    epoch = [each for step in range(corpus.steps.per_epoch) for each in corpus.steps.examples(step + 1)]
    trained, held_out = (
        Counter(each.place for each in epoch),
        Counter(each.place for each in corpus.held_out_examples()),
    )
    assert not trained.keys() & held_out.keys()
    assert bool(held_out) == bool(share)
    for path, kinds in zip(paths, files, strict=True):
        found = {place.number: count for place, count in (trained + held_out).items() if place.file == path}
        kept = [line for line, fate in expected[path].items() if not fate]
        assert found == {line: 1 + (kind == "t5" and kinds[line - 1] == "dialogue") for line in kept}
        fates = Counter(filter(None, expected[path].values()))
        fates.update(
            name for name, side in (("trained on", trained), ("held out", held_out)) for at in side if at.file == path
        )
        assert {"source": path, "rows": len(expected[path]), **fates} in corpus.row_summaries


def numbered(count):
    return datasets.Dataset.from_list([{"text": str(n)} for n in range(count)])


@pytest.mark.parametrize(
    ("split", "kept"), [("train[:80%]", "01234567"), ("train[-2:]", "89"), ("train[:1]+train[5:7]", "056")]
)
@pytest.mark.parametrize("has_splits", [False, True])
def test_a_slice_of_a_saved_dataset(seen, tmp_path, has_splits, split, kept):
    saved = datasets.DatasetDict(train=numbered(10), test=numbered(1)) if has_splits else numbered(10)
    saved.save_to_disk(tmp_path / "saved")
    assert seen({"path": tmp_path / "saved", "split": split}) == [f"⟦<s>{n}</s>⟧" for n in kept]


@pytest.mark.parametrize(
    ("keys", "code"),
    [({"split": "test"}, "data-not-found"), ({"split": "train[:x]"}, "bad-config"), ({"revision": "v1"}, "bad-config")],
)
def test_what_a_saved_dataset_lacks_cannot_be_chosen(seen, tmp_path, keys, code):
    numbered(3).save_to_disk(tmp_path / "saved")
    refusal(code, seen, {"path": tmp_path / "saved"} | keys)


@pytest.mark.parametrize(
    ("names", "choice"),
    [
        (
            ["data/train_sft-00000-of-00002-a3f9", "data/train_sft-00001-of-00002-0b", "data/train_gen-00000-of-00001"],
            {"split": "train_sft"},
        ),
        (["train_sft-0", "train_sft-1", "train_gen-0"], {"split": "train_sft"}),
        (["train-0", "train-1", "train_old"], {"split": "train"}),
        (["en/train-0", "en/train-1", "de/train-0"], {"subset": "en"}),
    ],
)
def test_the_splits_and_subsets_of_a_folder_are_not_merged(seen, tmp_path, names, choice):
    for number, name in enumerate(names):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / "set" / f"{name}.jsonl", [{"text": str(number)}])
    assert f"{next(iter(choice))}: " in refusal("ambiguous-data", seen, tmp_path / "set")
    assert seen({"path": tmp_path / "set"} | choice) == ["⟦<s>0</s>⟧", "⟦<s>1</s>⟧"]


@pytest.mark.slow
def test_a_transform_is_run_again_whatever_it_depends_on(config, tmp_path):
    (tmp_path / "shape.py").write_text(
        "import functools, pathlib, random, helper\n"
        "def add(row, end):\n"
        "    return {'text': row['a'] + end + helper.END + pathlib.Path('end').read_text() + str(random.random())}\n"
        "shape = functools.partial(add, end='!')\n"
    )
    config["data"] = {"train": write_rows(tmp_path / "rows.jsonl", [{"a": "x"}]), "transform": "shape.py:shape"}
    (tmp_path / "run.yml").write_text(yaml.safe_dump(config))
    shown = []
    for end in "?#":
        (tmp_path / "helper.py").write_text(f"END = {end!r}\n")
        os.utime(tmp_path / "helper.py", (0, 0))
        (tmp_path / "end").write_text(end)
        shown.append(re.search("<s>(.*)</s>", command("data", "run.yml", cwd=tmp_path).stdout)[1])
    assert [text[:4] for text in shown] == ["x!??", "x!##"]
    assert shown[0][4:] == shown[1][4:]


def test_an_edited_partial_changes_the_tokens(seen, tmp_path):
    for end in "!?":
        source = (
            f"import functools\nshape = functools.partial(lambda row, end: {{'text': row['a'] + end}}, end={end!r})"
        )
        (tmp_path / "shape.py").write_text(source)
        assert seen([{"a": "x"}], f"data.transform={tmp_path}/shape.py:shape") == [f"⟦<s>x{end}</s>⟧"]


def test_pairs_that_hold_no_preference_are_counted_or_refused(seen):
    rows, heard = [{"prompt": "q", "chosen": "z", "rejected": other} for other in "zj"], Heard()
    assert len(seen(rows, "objective.type=dpo", heard=heard)) == 1
    assert "1 trained on, 1 no preference" in heard.notes
    assert "holds a preference" in refusal("no-examples", seen, rows[:1], "objective.type=dpo")
