import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from surefit.data.packing import sequences_of
from surefit.kernels.distribution import Distribution
from surefit.models import generation
from surefit.objectives.rl import policy_gradient

import aligning
import tiny
from plain import log_probs_alone, rollouts_of, twin_of
from running import Heard, assert_same_run, metrics, prepared, refusal, summary, train, trainer_of, write_rows


def first_step(config, *overrides):
    """The plain model as it was before that step, the step's metrics, and its answers."""
    ready = prepared(config, *overrides)
    run = trainer_of(ready)
    return twin_of(run), *rollouts_of(run, ready.corpus.steps.examples(1))


@pytest.mark.drill("R1")
def test_top_k_and_a_least_length_in_the_config(on_prompts):
    on_prompts["objective"] |= {"type": "ppo", "max_new_tokens": 20, "min_new_tokens": 16}
    assert "from the distribution that is scored" in refusal("bad-config", train, on_prompts, "objective.top_k=2")
    _, found, rollouts = first_step(on_prompts)
    assert min(each.length for each in rollouts) > 16
    assert found["answer_kl"] == pytest.approx(0, abs=1e-4)
    for each in rollouts:
        torch.testing.assert_close(each.sampling_log_probs, each.log_probs, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.drill("R1")
def test_top_k_and_a_least_length_in_the_models_own_settings(on_prompts, tmp_path):
    usual = train(on_prompts, "objective.type=ppo", f"output={tmp_path / 'usual'}")
    file, heard = Path(tiny.save("llama", tmp_path / "narrow", stops=40), "generation_config.json"), Heard()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": True, "top_k": 2, "min_new_tokens": 16}))
    train(on_prompts, "objective.type=ppo", f"model.name={file.parent}", heard=heard)
    assert_same_run(on_prompts["output"], usual.output)
    assert "top_k" in heard.notes and "min_new_tokens" in heard.notes


@pytest.mark.drill("R1")
def test_a_sampler_that_is_narrower_than_the_policy(on_prompts, monkeypatch):
    draw = generation.draw

    def top_2(logits, uniform):
        return draw(logits.masked_fill(logits < logits.topk(2).values[:, 1:], -1e30), uniform)

    monkeypatch.setattr(generation, "draw", top_2)
    refusal("sampling-differs", train, on_prompts, "objective.type=ppo")


@pytest.mark.drill("R1")
def test_a_kl_that_stays_negative(on_prompts, monkeypatch):
    class Stale(policy_gradient.LocalRollouts):
        def sample(self, requests, distribution):
            start[:] = start or [self._learner.snapshot()]
            with self._learner.restored(start[0]):
                return super().sample(requests, distribution)

    start = []
    monkeypatch.setattr(policy_gradient, "LocalRollouts", Stale)
    settings = "checks.warn=sampling-differs", "train.steps=40", "optimizer.lr=1e-2", "objective.kl_weight=0"
    assert "top_k" in refusal("negative-kl", train, on_prompts, *settings)


@pytest.mark.drill("R2")
@pytest.mark.parametrize("packed", [True, False])
def test_the_score_is_read_at_the_end_of_the_last_answer(on_pairs, model, tmp_path, packed):
    def turns(*texts):
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]

    rows = [
        {"prompt": turns("a latte", "yes", "large" * length), "chosen": "one", "rejected": "two"} for length in (1, 9)
    ]
    (tmp_path / "ends.jinja").write_text("{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}")
    data = f"data={{train: {write_rows(tmp_path / 'rows.jsonl', rows)}, chat_template: {tmp_path / 'ends.jinja'}}}"
    ready = prepared(on_pairs, f"model.name={model('gpt2', pad_token_id=2)}", "objective.type=reward", data)
    run, texts = trainer_of(ready), sequences_of(list(ready.corpus.in_file_order()))
    assert np.count_nonzero(texts[0].input_ids == 2) >= 3
    with torch.no_grad():
        run.model.pack(False)
        base = run.model.base
        alone = [base.score(base.base_model(torch.tensor(each.input_ids)[None])[0][0, -1]) for each in texts]
        run.model.pack(packed)
        torch.testing.assert_close(run.model(texts), torch.stack(alone))
        torch.testing.assert_close(run.model(texts[::-1]).flip(0), torch.stack(alone))
    assert abs(alone[0] - alone[1]) > 1e-3


@pytest.mark.drill("R3")
def test_dropout_is_off(on_pairs, on_prompts, model, tmp_path):
    noisy = f"model.name={model('gpt2', dropout=0.3)}", "adapter={rank: 4}", "train.recompute=true"
    train(on_pairs, *noisy)
    assert metrics(on_pairs["output"], "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    frozen = (
        "objective={type: ppo, clip: 1e-4, rewards: {function: '" + aligning.function("letters")["function"] + "'}}"
    )
    ready = prepared(on_prompts, *noisy, frozen, "objective.max_new_tokens=8")
    found = trainer_of(ready).objective.step(ready.corpus.steps.examples(1), 0.0)
    assert (found["clip_share"], found["kl"]) == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.drill("R3")
@pytest.mark.parametrize("job", ["on_pairs", "on_prompts"])
def test_noise_that_goes_by_another_name(request, job):
    def shake(module, _, output):
        return output + torch.randn_like(output) if type(module).__name__ == "LlamaMLP" and module.training else None

    with torch.nn.modules.module.register_module_forward_hook(shake):
        assert "differs from its reference" in refusal("wrong-start", train, request.getfixturevalue(job))


@pytest.mark.slow
@pytest.mark.drill("R4")
def test_groups_in_which_no_answer_beats_another(on_prompts, tmp_path):
    on_prompts["train"]["steps"] = 100
    constant = f"objective.rewards={json.dumps(aligning.function('constant'))}"
    assert "only their rewards are identical" in refusal("flat-rewards", train, on_prompts, constant)
    assert metrics(on_prompts["output"], "flat_share") == [1] * 8
    cold = "objective.temperature=1e-6", f"output={tmp_path / 'cold'}"
    assert "the answers themselves are identical" in refusal("flat-rewards", train, on_prompts, *cold)
    assert summary(tmp_path / "cold")["step"] <= 3
    assert "group_size of 1" in refusal("bad-config", train, on_prompts, "objective.group_size=1")


@pytest.mark.slow
@pytest.mark.drill("R4")
def test_resuming_does_not_get_past_flat_rewards(on_prompts):
    settings = f"objective.rewards={json.dumps(aligning.function('constant'))}", "train.steps=12", "train.save_every=2"
    with pytest.raises(KeyboardInterrupt):
        train(on_prompts, *settings, heard=Heard(terminate_at=2))
    for _ in range(2):
        assert "by step 8" in refusal("flat-rewards", train, on_prompts, *settings)


@pytest.mark.drill("R4")
def test_a_run_that_is_too_short_to_be_stopped_is_not_called_done(on_prompts):
    refusal("flat-rewards", train, on_prompts, f"objective.rewards={json.dumps(aligning.function('constant'))}")


@pytest.mark.slow
def test_a_reward_that_is_rarely_earned_raises_no_alarm(on_prompts):
    heard = Heard()
    rare = "objective.rewards={function: format, options: {pattern: '[a-c].*'}}"
    train(on_prompts, rare, "objective.group_size=4", "train.steps=25", "data.eval=null", heard=heard)
    assert max(metrics(on_prompts["output"], "flat_share")) == 1
    assert heard.warnings == []


@pytest.mark.slow
@pytest.mark.drill("R5")
@pytest.mark.parametrize("method", ["adapter={rank: 4}", "adapter=null"])
def test_the_reference_is_the_fine_tuned_model_that_the_run_starts_from(config, on_pairs, tmp_path, method):
    start = train(config, method, f"output={tmp_path / 'sft'}").model
    settings = [f"model.name={start}"] if method == "adapter=null" else [f"adapter.init_from={start}"]
    ready = prepared(on_pairs, *settings)
    run, pairs = trainer_of(ready), ready.corpus.steps.examples(1)
    expected = [log_probs_alone(twin_of(run), each).detach() for each in sequences_of(pairs)]
    losses = [run.objective.step(pairs, 0.01)["loss"] for _ in range(3)]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[2] < 0.6
    torch.testing.assert_close(run.objective.reference.log_probs(sequences_of(pairs)), expected)


@pytest.mark.slow
@pytest.mark.drill("R5")
def test_a_reference_that_changes(on_pairs, tmp_path):
    folder = tiny.save("llama", tmp_path / "start")
    on_pairs["model"] = {"name": folder}
    train(on_pairs)
    tensors = {name: 1.1 * tensor for name, tensor in load_file(Path(folder, "model.safetensors")).items()}
    save_file(tensors, Path(folder, "model.safetensors"))
    assert "that the training began from" in refusal("run-changed", train, on_pairs, "train.steps=5")
    on_pairs["output"] = str(tmp_path / "other")
    heard = Heard()

    def drift(module, _, output):
        return 2 * output if type(module).__name__ == "LlamaMLP" and heard.steps else None

    with torch.nn.modules.module.register_module_forward_hook(drift):
        assert "by step" in refusal("reference-changed", train, on_pairs, heard=heard)
    on_pairs["output"] = str(tmp_path / "third")
    train(on_pairs)
    with torch.nn.modules.module.register_module_forward_hook(drift):
        assert "since the checkpoint" in refusal("reference-changed", train, on_pairs, "train.steps=5")


@pytest.mark.drill("R6")
def test_a_reward_model_that_numbers_its_tokens_otherwise(on_prompts, tmp_path):
    judge = tiny.save_classifier("llama", tmp_path / "judge")
    file = Path(judge, "tokenizer.json")
    saved = json.loads(file.read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {token: len(vocabulary) + 2 - number for token, number in vocabulary.items() if number > 2}
    file.write_text(json.dumps(saved))
    on_prompts["objective"] |= {"type": "ppo", "rewards": [{"model": judge}]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    for each in first_step(on_prompts)[2]:
        assert tokenizer.encode(each.prompt.prompt) != each.prompt.input_ids.tolist()
        direct = network(**tokenizer(each.prompt.prompt + each.text, return_tensors="pt")).logits.item()
        assert each.reward == pytest.approx(direct, abs=1e-5)
    assert "its tokenizer is not that of" in refusal("bad-reward", train, on_prompts, f"objective.critic={judge}")


@pytest.mark.drill("R7")
def test_a_reward_models_head(on_pairs, on_prompts, model, tmp_path):
    judge = train(on_pairs, "objective.type=reward", "adapter={rank: 4}", f"output={tmp_path / 'judge'}")
    on_prompts["objective"] |= {"type": "ppo", "rewards": [{"model": str(judge.output)}]}
    ready, rewards = prepared(on_prompts), []
    for seed in (1, 2):
        torch.manual_seed(seed)
        run = trainer_of(prepared(on_prompts, f"train.seed={seed}"))
        rollouts = rewards[0][0] if rewards else rollouts_of(run, ready.corpus.steps.examples(1))[1]
        run.objective._rewards.score([rollouts])
        rewards.append((rollouts, [each.reward for each in rollouts]))
    assert rewards[0][1] == rewards[1][1]
    assert "score.weight" in refusal("bad-reward", train, on_prompts, f"objective.rewards={{model: {model()}}}")
    file = judge.model / "adapter_model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "score" not in name}, file)
    assert "weights have changed" in refusal("bad-weights", train, on_prompts)
    unrecorded = shutil.copytree(judge.model, tmp_path / "theirs", ignore=shutil.ignore_patterns("surefit.json"))
    assert "score.weight" in refusal("bad-reward", train, on_prompts, f"objective.rewards={{model: {unrecorded}}}")


@pytest.mark.drill("R8", "R10")
@pytest.mark.parametrize("objective", ["grpo", "ppo"])
def test_short_and_long_prompts_at_one_temperature(on_prompts, model, tmp_path, objective):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "~" * length} for length in (2, 29, 2, 29)])
    settings = f"model.name={model('gpt2')}", f"data={{train: {rows}}}", f"objective.type={objective}"
    plain, _, rollouts = first_step(on_prompts, *settings, "objective.temperature=0.5")
    assert {each.prompt.tokens for each in rollouts} == {3, 30}
    for each in rollouts:
        alone = log_probs_alone(plain, each.example, 0.5)
        torch.testing.assert_close(
            [each.sampling_log_probs, each.log_probs, each.reference_log_probs], [alone] * 3, rtol=0, atol=1e-4
        )


@pytest.mark.drill("R8")
def test_a_sampler_at_another_temperature(on_prompts, monkeypatch):
    class Warmer(policy_gradient.LocalRollouts):
        def sample(self, requests, distribution):
            return super().sample(requests, Distribution(1.0, distribution.stops))

    monkeypatch.setattr(policy_gradient, "LocalRollouts", Warmer)
    refusal("sampling-differs", train, on_prompts, "objective.temperature=0.5")
    assert summary(on_prompts["output"])["status"] == "refused"


@pytest.mark.slow
@pytest.mark.drill("R9")
@pytest.mark.parametrize("gap", ["none", "nan"])
def test_answers_that_get_no_reward(on_prompts, gap):
    on_prompts["objective"] |= {"group_size": 3, "rewards": [aligning.function("patchy", options={"gap": gap})]}
    _, found, rollouts = first_step(on_prompts)
    assert (found["unscored"], len(rollouts)) == (4, 8)
    assert found["reward"] == pytest.approx(-1 - sum(len(each.text) for each in rollouts) / 8)
    heard = Heard()
    train(on_prompts, heard=heard)
    assert sum("patchy gave None or NaN" in warning for warning in heard.warnings) == 1


@pytest.mark.drill("R9")
def test_a_reward_that_never_applies(on_prompts):
    heard = Heard()
    on_prompts["objective"] |= {"rewards": [aligning.function("silent"), aligning.function("letters")]}
    train(on_prompts, "data.eval=null", heard=heard)
    (idle_reward,) = heard.warnings
    assert "silent has given None for every answer" in idle_reward
