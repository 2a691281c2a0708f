"""Keys that have no effect where the user did not write them: in one of several stages, or in another tool's file."""

import json
from pathlib import Path

from surefit.commands.load_config import read_config
from surefit.config import Draft
from surefit.config.stages import split

from running import Heard, refusal, train

BASE = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, "output": "out"}


def test_a_shared_key_is_refused_only_if_no_stage_reads_it():
    dpo = {"objective": {"type": "dpo"}}
    draft = Draft(BASE | {"adapter": {"dropout": 0.1}, "stages": {"a": {"train": {}}, "b": dpo}})
    assert [stage.draft.validate().adapter.dropout for stage in split(draft, []).values()] == [0.1, 0]
    for override in ("stages.a.objective.type=dpo", "stages.b.adapter.dropout=0.1"):
        assert "no effect under dpo" in refusal("bad-config", split(draft, [override])["b"].draft.validate)


def test_a_stages_template_goes_with_a_shared_prompt_that_is_text():
    draft = Draft(BASE | {"stages": {"a": {"data": {"chat_template": "chatml"}}}}).overridden(["data.prompt={text}"])
    data = split(draft, [])["a"].draft.validate().data
    assert (data.prompt, data.chat_template) == ("{text}", "chatml")


def test_what_deepspeed_would_not_read_is_left_out_of_its_file(tmp_path):
    zero = {"stage": 3, "allgather_partitions": True, "overlap_comm": True}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    config = read_config(BASE, [f"parallel.deepspeed_config={tmp_path / 'ds.json'}"], Heard(), to_run=False)
    assert config.parallel.zero_options == {"overlap_comm": True}


def late(completions, trainer_state, **_):
    """It tells answers apart from the second step on, and never beats the first evaluation."""
    return [-len(text) * (trainer_state.global_step > 0) * (len(completions) > 4) for text in completions]


def test_a_best_step_that_had_learned_nothing_is_not_exported(on_prompts):
    on_prompts["objective"] |= {"rewards": [{"function": f"{__file__}:late"}], "kl_weight": 0}
    text = refusal("weights-still", train, on_prompts, "train.keep_best=true", "train.eval_every=1")
    assert "the weights of step 1 are those that the run began with" in text
    assert not Path(on_prompts["output"], "model").exists()
