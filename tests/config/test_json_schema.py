"""The JSON Schema takes what surefit takes."""

import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from surefit.config import load_config

import tiny
from running import invoked, refusal

LEAST = {"model": {"name": "a/b"}, "data": {"train": "rows.csv"}, "output": "run"}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(invoked("schema").stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_examples_and_a_runs_own_config_are_valid(validator, taught):
    for path in [*(tiny.ROOT / "examples").glob("*.yml"), taught / "config.yaml"]:
        validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "more",
    [
        {"adapter": {}, "optimizer": {"clip": None, "warmup_steps": "10%"}},
        {"adapter": {"targets": "q_proj"}, "track": {"wandb": True}},
        {"data": {"train": ["a.csv", {"path": "b.csv"}]}, "train": None},
        {"objective": {"type": "grpo", "rewards": {"function": "format"}}},
        {"objective": {"loss": "losses.py:dft"}},
        {"objective": {"type": "dpo", "loss": "losses.py:dpop"}},
        {"objective": {"type": "ppo", "loss": "my.losses:reinforce", "rewards": {"function": "format"}}},
        {"objective": {"type": "objectives.py:SLiC", "margin": 1}},
    ],
)
def test_short_forms_are_valid(validator, more):
    load_config(LEAST | more)
    validator.validate(LEAST | more)


@pytest.mark.parametrize(
    "more",
    [
        {"optimiser": {}},
        {"model": {}},
        {"train": {"steps": 0}},
        {"optimizer": {"lr_factors": {"a": -1}}},
        {"adapter": {"type": "prompt", "rank": 4}},
        {"parallel": {"engine": "zero"}},
        {"objective": {"type": "dop"}},
        {"objective": {"type": "dpo", "loss": "ipoo"}},
        {"objective": {"type": "sft", "loss": "ipo"}},
        {"objective": {"type": "reward", "loss": "losses.py:dft"}},
        {"objective": {"type": "sft", "margin": 1}},
    ],
)
def test_mistakes_are_invalid(validator, more):
    refusal("bad-config", load_config, LEAST | more)
    assert not validator.is_valid(LEAST | more)
