"""A key that is written counts as given, whatever its value. A run's own record of its config still loads."""

import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from surefit import Config, Diagnosis
from surefit.config import load_config
from surefit.distributed.engines.specs import layout_faults
from surefit.training.job import Job

from running import Heard, metrics, refusal, train

BASE = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, "output": "out"}
GRPO, PPO = (f"objective={{type: {name}, rewards: [{{function: format}}]}}" for name in ("grpo", "ppo"))

# For each key: its default, another value, and in which of the methods below it is read.
CONDITIONAL = {
    "model.int8_threshold": (6.0, 2.0, lambda m: m["model.quantize"] == "int8"),
    "optimizer.betas": ([0.9, 0.999], [0.8, 0.9], lambda m: m["optimizer.name"].startswith("adamw")),
    "optimizer.eps": (1e-8, 1e-6, lambda m: m["optimizer.name"].startswith("adamw")),
    "optimizer.momentum": (0.0, 0.9, lambda m: m["optimizer.name"] == "sgd"),
    "optimizer.min_lr_ratio": (0.0, 0.1, lambda m: m["optimizer.schedule"] != "constant"),
    "optimizer.warmup_shape": ("linear", "log", lambda m: m["optimizer.warmup_steps"]),
    "optimizer.warmup_from": (0.0, 0.1, lambda m: m["optimizer.warmup_steps"]),
    "parallel.zero_stage": (3, 2, lambda m: m["parallel.engine"] in ("auto", "deepspeed")),
    "objective.margin": (0.5, 1.0, lambda m: "simpo" in m["objective"]),
    "objective.desirable_weight": (1.0, 2.0, lambda m: "kto" in m["objective"]),
    "objective.clip": (0.2, 0.1, lambda m: "passes: 2" in m["objective"]),
    "objective.value_weight": (0.1, 1.0, lambda m: "ppo" in m["objective"] and "critic" not in m["objective"]),
    "objective.kl_horizon": (10_000, 10, lambda m: "kl_target" in m["objective"]),
}
REWARDS = "rewards: [{function: format}]"
METHODS = {
    "model.quantize": ["none", "nf4", "int8"],
    "optimizer.name": ["adamw", "adamw_8bit", "adafactor", "sgd"],
    "optimizer.schedule": ["constant", "linear", "cosine"],
    "optimizer.warmup_steps": [0, 5, "10%"],
    "parallel.engine": ["auto", "ddp", "fsdp", "deepspeed"],
    "objective": [
        "{}",
        *(f"{{type: dpo, loss: {loss}}}" for loss in ("sigmoid", "simpo", "kto")),
        *(f"{{type: {name}, passes: {passes}, {REWARDS}}}" for name in ("grpo", "ppo") for passes in (1, 2)),
        f"{{type: ppo, passes: 2, critic: some/critic, kl_target: 1, {REWARDS}}}",
    ],
}
methods = st.fixed_dictionaries({key: st.sampled_from(values) for key, values in METHODS.items()})


def overrides_of(values):
    return ["adapter={}", *(f"{key}={value}" for key, value in values.items())]


def accepted(source, overrides):
    try:
        config = load_config(source, overrides)
    except Diagnosis:
        return None
    return None if any("has no effect" in fault.message for fault in layout_faults(config)) else config


@settings(max_examples=300)
@given(methods, st.dictionaries(st.sampled_from(list(CONDITIONAL)), st.integers(0, 1), max_size=3))
def test_keys_are_refused_exactly_where_they_are_not_read(method, choices):
    written = {key: CONDITIONAL[key][choice] for key, choice in choices.items()}
    is_read = all(CONDITIONAL[key][2](method) for key in written)
    assert bool(accepted(BASE, overrides_of(method | written))) == is_read


@pytest.mark.slow
@settings(max_examples=150)
@given(methods, st.dictionaries(st.sampled_from(list(CONDITIONAL)), st.integers(0, 1)))
def test_a_config_means_the_same_after_every_round_trip(method, choices):
    written = {key: CONDITIONAL[key][choice] for key, choice in choices.items() if CONDITIONAL[key][2](method)}
    config = load_config(BASE, overrides_of(method | written))
    record = yaml.safe_load(yaml.safe_dump(config.model_dump(mode="json")))
    copies = accepted(record, []), Config.model_validate(record), Job.from_json(Job(config).to_json()).config
    for copy in copies:
        assert copy == config == accepted(copy, [])
        assert copy.parallel.named_engine == config.parallel.named_engine
    assert accepted(config.with_values(optimizer=config.optimizer.at_full_rate()), [])


@settings(max_examples=150)
@given(methods, methods, st.sampled_from(list(CONDITIONAL)))
def test_an_override_of_a_record_does_what_it_does_to_the_file(method, other, key):
    config = load_config(BASE, overrides_of(method))
    del other["objective"]
    assume(key != "parallel.zero_stage" or other["parallel.engine"] != "auto")
    for overrides in (overrides_of(other), [*overrides_of(other), f"{key}={CONDITIONAL[key][0]}"]):
        assert accepted(config.model_dump(mode="json"), overrides) == accepted(config, overrides)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([GRPO, "objective.clip_high=0.28"], "clip_high has no effect with one update a step"),
        ([GRPO, "objective.ratio=answer"], "ratio has no effect with one update a step"),
        ([PPO, "objective.passes=1", "objective.value_clip=0.2"], "value_clip has no effect"),
        (["objective={type: dpo, loss: orpo, sft_weight: 0}"], "does not use sft_weight"),
        (["objective.type=dpo", "adapter.dropout=0.05"], "adapter.dropout has no effect under dpo"),
        (["parallel={zero_stage: 2, zero_options: {sub_group_size: 9}}"], "ZeRO-2 does not read"),
        (["parallel.zero_options.round_robin_gradients=true"], "ZeRO-3 does not read"),
        (["parallel.zero_options.pin_memory=true"], "no effect without offload"),
        (["optimizer={name: sgd, clip: 0}"], "needs a number for lr"),
    ],
)
def test_a_setting_that_could_not_act_is_refused(overrides, cause):
    assert cause in refusal("bad-config", load_config, BASE, overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer={name: sgd, paged: false}"],
        ["objective={type: dpo, loss: kto, label_smoothing: 0, sft_weight: 0}", "adapter.dropout=0"],
        ["adapter={}", "model.init=pretrained", "model.frozen=[]"],
        ["watchdog={enabled: false, restarts: 0, stall_seconds: auto}"],
    ],
)
def test_turning_off_what_is_not_there_is_honoured(overrides):
    assert accepted(BASE, overrides)


def test_a_record_of_the_first_release_may_hold_what_that_passed_over():
    record = load_config(BASE, [GRPO, "parallel.engine=deepspeed"]).model_dump(mode="json")
    record["objective"] |= {"clip_high": 0.28, "ratio": "answer"}
    record["optimizer"]["warmup_shape"] = "log"
    record["parallel"]["zero_options"] = {"allgather_partitions": True, "overlap_comm": True}
    refusal("bad-config", load_config, record)
    del record["model"]["ordinary_tokens"]
    expected = load_config(BASE, [GRPO, "parallel={engine: deepspeed, zero_options: {overlap_comm: true}}"])
    assert load_config(record) == Config.model_validate(record) == expected
    record["optimizer"]["momentum"] = 0.9
    assert "adamw does not use momentum" in refusal("bad-config", load_config, record)


def test_a_run_resumes_from_its_own_config_on_another_optimizers_defaults(config):
    with pytest.raises(KeyboardInterrupt):
        train(config, "optimizer={name: sgd, schedule: constant}", heard=Heard(terminate_at=1))
    assert train(f"{config['output']}/config.yaml").step == 3


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["null", "{type: lora}", "{type: prompt}"])
def test_sgd_at_the_automatic_rate_learns_about_as_fast_as_adam(config, tmp_path, adapter):
    def gain(name):
        settings = f"adapter={adapter}", f"optimizer={{name: {name}}}", f"data.eval={config['data']['train']}"
        first, last = metrics(train(config, *settings, f"output={tmp_path / name}").output, "eval_loss")
        return first - last

    assert gain("sgd") > gain("adamw") / 10 > 0


def test_momentum_leaves_the_length_of_sgds_automatic_steps():
    rates = [load_config(BASE, [f"optimizer={{name: sgd, momentum: {each}}}"]).rate for each in (0, 0.9)]
    assert rates == [0.02, 0.002]
