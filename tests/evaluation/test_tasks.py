import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from surefit.evaluation.custom_score import ScoreFunction
from surefit.evaluation.tasks import NO_LABEL, Json, Labels, Question, Text, task_name
from surefit.evaluation.text_metrics import bleu, rouge

import tiny
from running import refusal


def asked(*references):
    return [Question(None, "", reference, {}) for reference in references]


@pytest.mark.parametrize(
    ("references", "name"),
    [
        (["spam", "ham"] * 5, "labels"),
        (["<think>It sells pills.</think>\nspam", "ham"] * 5, "labels"),
        ([row["output"] for row in tiny.orders()], "json"),
        (['<tool_call>\n{"name": "order", "arguments": {"n": 1}}\n</tool_call>'] * 9, "json"),
        ([str(number) for number in range(20)], "text"),
        ([row["instruction"] for row in tiny.orders()], "text"),
    ],
)
def test_the_references_choose_the_task(references, name):
    assert task_name(references, ()) == name


def test_labels_are_scored_as_worked_by_hand():
    task, answers = Labels(asked("a", "a", "a", "b", "b", "c")), ["a", " A.", "b", "b", "a or b", "a"]
    assert task.score_each(answers) == [100, 100, 0, 100, 0, 0]
    details = task.details(answers)
    assert details["confusion"] == {"a": {"a": 2, "b": 1}, "b": {"b": 1, NO_LABEL: 1}, "c": {"a": 1}}
    assert [each["F1"] for each in details["classes"].values()] == pytest.approx([200 / 3, 50, 0])
    assert task.further_scores(answers) == {"macro F1": pytest.approx((200 / 3 + 50) / 3)}


def test_labels_that_differ_in_a_sign_stay_apart():
    assert Labels(asked("-1", "1", "A+", "A-")).score_each(["1", "-1", "A-", "A+"]) == [0] * 4


def test_json_is_compared_by_value_and_by_field():
    task = Json(asked(*['{"n": 1, "of": {"size": "large"}}'] * 4))
    answers = ['```json\n{"of":{"size":"large"},"n":1.0}\n```', '{"n": true, "of": {"size": "large"}}', '{"n": 1', "{}"]
    assert task.score_each(answers) == [100, 50, 0, 0]
    assert task.further_scores(answers) == {"valid JSON": 75, "exact match": 25}
    assert [task.details(answers)["fields"][name]["accuracy"] for name in ("n", "of.size")] == [25, 50]


def test_free_text_gets_the_libraries_own_scores():
    answer, reference = "The cat_sat, on 2 mats!", "the cat sat on the mat"
    task = Text(asked(reference))
    assert task.score_each([answer]) == [sacrebleu.sentence_chrf(answer, [reference]).score]
    scores, theirs = task.further_scores([answer]), RougeScorer(["rouge2"]).score(reference, answer)["rouge2"].fmeasure
    assert scores["ROUGE-2"] == pytest.approx(100 * theirs)
    assert scores["BLEU"] == pytest.approx(sacrebleu.corpus_bleu([answer], [[reference]]).score)


def test_other_scripts_are_seen():
    assert rouge(["кошка спит"], ["кошка ест"])["ROUGE-1"] == 50
    texts = ["東京は大きい"], ["東京は大きな"]
    assert (round(rouge(*texts)["ROUGE-1"]), bleu(*texts)[0] > 50, "tok:char" in bleu(*texts)[1]) == (83, True, True)


def test_numbers_are_right_or_wrong_and_get_no_other_score():
    task = Text(asked("12", "7"))
    assert (task.metric, task.score_each(["120", "7"]), task.further_scores(["120", "7"])) == (
        "exact match",
        [0, 100],
        {},
    )


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda text: 1, "takes (text)"),
        (lambda answer: 1 / len(answer), "ZeroDivisionError"),
        (lambda answer: None, "returned None"),
        (lambda answer: float("nan"), "returned nan"),
    ],
)
def test_a_score_that_gives_no_number_is_named(function, says):
    assert says in refusal("bad-score", lambda: ScoreFunction(function)([{"answer": "", "place": "row 1"}]))
