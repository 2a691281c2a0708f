import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from surefit.objectives.rl.rewards import builtin

import aligning
from plain import rollouts_of
from running import SHARED, Heard, metrics, needs_shared, prepared, refusal, train, trainer_of, write_rows


@pytest.mark.parametrize(
    ("said", "wanted", "reward"),
    [
        ("3 + 4 = 7, so she has 1,200.", "work\n#### 1200", 1),
        ("It is $18.00", 18, 1),
        ("#### 5\nNext question: 6", "5", 1),
        ("<answer>-3</answer> in 2 steps", "#### -3", 1),
        ("pages 10-3", "-3", 0),
        ("7, or perhaps 8", "7", 0),
        ("no idea", "7", 0),
        (r"So \boxed{\frac{1}{2}}.", r"\frac{1}{2}", 1),
        (" paris.", "Paris", 1),
        ("not Paris", "Paris", 0),
        (r"\boxed{\frac{1}{2}}", 2, 0),
        (r"\boxed{3/4}", 4, 0),
        (r"\boxed{2^{10}}", 10, 0),
        (r"\boxed{\sqrt{5}}", 5, 0),
        (r"\boxed{\frac{\sqrt{3}}{2}}", r"\frac{\sqrt{3}}{2}", 1),
        (r"\boxed{\$1{,}000}", 1000, 1),
        ("#### Step 1\nThe answer is 42", 1, 0),
        ("#### 1. Add\nThe answer is 42.", 42, 1),
        ("#### -$5", -5, 1),
        ("0", 0, 1),
        ("120", "1.2E+02", 1),
        ("1e5", "1e5", 1),
        ("1e5", 100000, 1),
        ("So 100,000 in all", "1e5", 1),
        ("#### 2.5E-3\nDone", 0.0025, 1),
        ("0.00001", 1e-05, 1),
        ("1e5", 5, 0),
        ("2e-7", "1e-7", 0),
        (r"\boxed{3 \times 10^{8}}", "3e8", 1),
        ("It is 3 × 10^8 m/s.", "3e8", 1),  # noqa: RUF001
        ("1/2", "0.5", 1),
        ("0.5", "1/2", 1),
        ("The chance is 1/2.", 0.5, 1),
        ("The chance is **-2/4**", "-1/2", 1),
        (r"Of 4 tries, that makes $\frac{1}{2}$ in all.", 0.5, 1),
        (r"\boxed{\dfrac12}", r"\frac{1}{2}", 1),
        (r"\boxed{1\frac{1}{2}}", 1.5, 1),
        ("1/3", "0.5", 0),
        ("0.33", "1/3", 0),
        ("0.0000002", "1/10000000", 0),
        ("It rose by 50%.", 0.5, 1),
        ("50", "50%", 1),
        ("5%", "50%", 0),
        ("x = 4", 4, 1),
        ("3 + 4 = 7", 7, 1),
        ("12*13", 156, 0),
        (r"\boxed{3+4}", 7, 0),
        (r"\boxed{3+4}", 4, 0),
        ("1 2 3", 123, 0),
        ("1 2 3", 6, 0),
        ("She pays $5 and then $12 more", 12, 1),
        ("12 kg", 12, 1),
        (r"\boxed{12 \text{ apples}}", 12, 1),
        (r"\boxed{45^\circ}", 45, 1),
        (r"\boxed{2^{10}}", 1024, 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        (r"\boxed{x^2 + 1}", "(x+1)^2", 0),
        (r"\boxed{(1, 2.0)}", "(1,2)", 1),
        (r"\boxed{(2, 1)}", "(1,2)", 0),
        (r"\boxed{\text{Paris}}", "Paris", 1),
        ("silent", "listen", 0),
        ("BA", "AB", 0),
        ("2020-05-01", "2020-01-05", 0),
        ("1:3", "10:30", 0),
        ("", "1/2", 0),
        ("7", None, None),
        ("7", float("nan"), None),
    ],
)
def test_exact_answer(said, wanted, reward):
    assert builtin.exact_answer([said, [{"role": "assistant", "content": said}]], Answer=[wanted] * 2) == [reward] * 2


@pytest.mark.slow
def test_exact_answer_in_another_thread_outlasts_an_answer_that_cannot_be_computed():
    said = ["1/2", r"\boxed{9^{9^{9^{9}}}}", "1/4"]
    with ThreadPoolExecutor() as threads:
        assert threads.submit(builtin.exact_answer, said, answer=[0.5] * 3).result(120) == [1, 0, 0]


def test_format():
    assert builtin.format(["<think>a\nb</think> 4\n", "<think>a</think>", "4"]) == [1, 0, 0]


@needs_shared
def test_on_gsm8k_each_solution_earns_its_own_reward_and_no_other():
    lines = [line for file in (SHARED / "gsm8k").glob("*.jsonl") for line in file.read_bytes().splitlines()]
    solutions = [json.loads(line)["answer"] for line in lines]
    results = [int(text.rpartition("####")[2].replace(",", "")) for text in solutions]
    assert set(builtin.exact_answer(solutions, answer=solutions)) == {1}
    assert set(builtin.exact_answer([f"Of 3, that leaves ${result:,}." for result in results], answer=solutions)) == {1}
    alike = [one == other for one, other in zip(results[1:], results, strict=False)]
    assert builtin.exact_answer(solutions[1:], answer=solutions[:-1]) == alike
    assert set(builtin.format(solutions, pattern=r".*\n#### \S+")) == {1}


def test_a_weighted_mix_of_a_classifier_and_a_function(on_prompts, classifier):
    judge = classifier("bert", labels=2, initializer_range=0.5)
    rewards = [{"model": judge, "label": "label_1", "weight": 2}, aligning.function("letters", weight=-0.5)]
    on_prompts["objective"] |= {"rewards": rewards, "unfinished_penalty": 3}
    ready = prepared(on_prompts)
    found, rollouts = rollouts_of(trainer_of(ready), ready.corpus.steps.examples(1))
    direct = transformers.pipeline("text-classification", judge, top_k=None, device="cpu")
    for each in rollouts:
        (chance,) = (own["score"] for own in direct([each.prompt.prompt + each.text])[0] if own["label"] == "LABEL_1")
        expected = 2 * chance - 0.5 * aligning.letters([each.text])[0] - 3 * (not each.finished)
        assert each.reward == pytest.approx(expected, abs=1e-4)
    assert 0 < found["finished_share"] < 1
    assert found["reward/letters"] == pytest.approx(sum(aligning.letters([each.text for each in rollouts])) / 32)


@pytest.fixture
def rewarded(on_prompts, tmp_path):
    """Trains with a reward function that has this source."""

    def run(source, *overrides, heard=None):
        (tmp_path / "mine.py").write_text(source)
        return train(
            on_prompts, f"objective.rewards={{function: '{tmp_path}/mine.py:reward'}}", *overrides, heard=heard
        )

    return run


def test_a_function_gets_what_trl_would_give_it(rewarded, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"say {n}"}], "Level": {"n": n}} for n in range(4)]
    source = (
        "import asyncio\n"
        "loops, steps = set(), []\n"
        "async def reward(prompts, completions, completion_ids, Level, trainer_state, **others):\n"
        "    loops.add(asyncio.get_running_loop())\n"
        "    assert len(loops) == 1 and trainer_state.global_step < trainer_state.max_steps == 3\n"
        "    assert [turns[0]['content'] for turns in prompts] == [f'say {own[\"n\"]}' for own in Level]\n"
        "    assert {turns[0]['role'] for turns in completions} == {'assistant'}\n"
        "    return [len(ids) for ids in completion_ids]\n"
    )
    data = f"data={{train: {write_rows(tmp_path / 'rows.jsonl', rows)}, chat_template: chatml}}"
    output = rewarded(source, data).output
    assert metrics(output, "reward") == metrics(output, "answer_length")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def rewards(completions): ...", "did you mean rewards?"),
        ("import no_such_module", "mine.py line 1"),
        ("def reward(completions):\n    return 1 / 0", "mine.py line 2"),
        ("def reward(completions): raise SystemExit(1)", "mine.py line 1"),
        ("def reward(completions, solution): ...", "it is given number, prompts, completions"),
        ("def reward(completions): return 1.0", "a number for each of"),
        ("def reward(completions): return [1.0]", "a number for each of"),
        ("def reward(completions): return ['good' for _ in completions]", "a number for each of"),
        ("def reward(completions): return [float('inf') for _ in completions]", "returned inf"),
        ("def reward(completions): return [None for _ in completions]", "reward gave None or NaN"),
    ],
)
def test_a_function_that_cannot_do_its_job(rewarded, source, said):
    assert said in refusal("bad-reward", rewarded, source)


@pytest.mark.parametrize(
    ("labels", "keys", "said"),
    [(2, {}, "has 2 labels"), (2, {"label": "good"}, "no label good"), (1, {"label": "LABEL_0"}, "gives one score")],
)
def test_a_label_that_does_not_suit_the_model(on_prompts, classifier, labels, keys, said):
    on_prompts["objective"]["rewards"] = [{"model": classifier("bert", labels=labels)} | keys]
    assert said in refusal("bad-reward", train, on_prompts)


@pytest.mark.slow
def test_a_reward_model_that_is_replaced_in_mid_run(on_prompts, classifier, tmp_path):
    shutil.copytree(classifier(), tmp_path / "judge")
    on_prompts["objective"]["rewards"] = [{"model": str(tmp_path / "judge")}]
    train(on_prompts)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(classifier())
    torch.nn.init.normal_(network.score.weight)
    network.save_pretrained(tmp_path / "judge")
    assert "have rewarded this run so far" in refusal("run-changed", train, on_prompts, "train.steps=5")


def test_a_function_that_is_edited_in_mid_run(rewarded):
    rewarded("def reward(completions): return list(map(len, completions))")
    heard = Heard()
    rewarded("def reward(completions): return [-len(text) for text in completions]", "train.steps=4", heard=heard)
    assert sum("has changed since the checkpoint" in warning for warning in heard.warnings) == 1


@pytest.mark.slow
def test_a_step_with_no_reward_makes_no_update(rewarded):
    source = (
        "def reward(completions, number): return [None if n in {} else len(c) for c, n in zip(completions, number)]"
    )
    in_order, heard = ("train.batch_size=1", "data.shuffle=false", "train.steps=14"), Heard()
    output = rewarded(source.format({1}), *in_order, heard=heard).output
    second = metrics(output)[2]
    assert (second["step"], second["reward"], second["unscored"], second["grad_norm"]) == (2, None, 8, 0)
    assert "step 2 makes no update, since none of its answers has a reward" in heard.warnings
    refusal("bad-reward", rewarded, source.format("range(1, 15)"), *in_order, f"output={output}-silent")


@pytest.mark.parametrize(("more", "template"), [({"system": "Be brief."}, "chatml"), ({"input": "to go"}, "alpaca")])
def test_a_reward_model_reads_a_row_as_it_was_trained_to(on_pairs, on_prompts, tmp_path, more, template):
    def data(rows):
        return f"data={{train: {write_rows(tmp_path / 'rows.jsonl', rows)}, chat_template: {template}}}"

    row, settings = {"instruction": "a latte"} | more, ("objective.type=reward", f"output={tmp_path / 'judge'}")
    judge = train(on_pairs, data([row | {"chosen": "yes", "rejected": "no"}]), *settings, "train.steps=1")
    ready = prepared(on_prompts, data([row]), f"objective.rewards={{model: {judge.output}}}")
    _, rollouts = rollouts_of(trainer_of(ready), ready.corpus.steps.examples(1))
    rollouts = [each for each in rollouts if each.text.strip()]
    as_pairs = prepared(on_pairs, data([row | {"chosen": each.text, "rejected": "no"} for each in rollouts]), *settings)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(judge.model)
    scores = [network(torch.tensor(pair.input_ids)[None]).logits.item() for pair in as_pairs.corpus.in_file_order()]
    assert [each.reward for each in rollouts] == pytest.approx(scores, abs=1e-5)


def test_samples_are_shown_with_their_rewards(on_prompts):
    output = train(on_prompts).output
    samples = [json.loads(line) for line in (output / "samples.jsonl").read_text().splitlines()]
    assert [each["step"] for each in samples] == [1, 1, 2, 2, 3, 3]
    assert [each["reward"] for each in samples] == aligning.letters([each["answer"] for each in samples])
    assert {"reward", "kl", "entropy", "clip_share", "answer_length"} <= metrics(output)[1].keys()
