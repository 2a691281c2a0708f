"""One TRL run of DPO, reward modelling, GRPO or PPO."""

import json
import sys
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.peers import DTYPES, arguments_of, in_order, pairs_of, rows_of, sentiment_reward, train


def tokenizer_of(job: dict[str, Any], **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(job["model"], **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def on_pairs(job: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """The rows are surefit's token ids, so the trainer's own tokenizing is passed over."""
    is_dpo = job["objective"] == "dpo"

    class Trainer(trl.DPOTrainer if is_dpo else trl.RewardTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    dtype = DTYPES[job["precision"]]
    if is_dpo:
        base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    else:
        base = AutoModelForSequenceClassification.from_pretrained(job["model"], dtype=dtype, num_labels=1)
    tokenizer = tokenizer_of(job)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # one that no row ends in
    base.config.pad_token_id = 0
    config = trl.DPOConfig if is_dpo else trl.RewardConfig
    return Trainer(
        model=PeftModel.from_pretrained(base, job["adapter"], is_trainable=True),
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(pairs_of(job)),
        args=config(max_length=None, **in_order(job), **arguments),
    )


def grpo(job: dict[str, Any], arguments: dict[str, Any]) -> Any:
    sampling = {"num_generations": job["group_size"], "max_completion_length": job["max_new_tokens"]}
    return trl.GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
        reward_funcs=sentiment_reward(job),
        processing_class=tokenizer_of(job, padding_side="left"),
        train_dataset=Dataset.from_list(rows_of(job)),
        args=trl.GRPOConfig(max_steps=job["steps"], beta=0.04, disable_dropout=True, **sampling, **arguments),
    )


def ppo(job: dict[str, Any], arguments: dict[str, Any]) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = tokenizer_of(job, padding_side="left")
    prompts = Dataset.from_list([{"input_ids": tokenizer.encode(row["prompt"])} for row in rows_of(job)])
    policy, reference = (AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32) for _ in range(2))
    judge, critic = (AutoModelForSequenceClassification.from_pretrained(job["judge"]) for _ in range(2))
    config = PPOConfig(
        total_episodes=job["steps"] * job["batch_size"],
        response_length=job["max_new_tokens"],
        num_ppo_epochs=job["passes"],
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
        local_rollout_forward_batch_size=job["batch_size"],
        **arguments,
    )
    return PPOTrainer(config, tokenizer, policy, reference, judge, prompts, critic, eval_dataset=prompts)


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    train({"grpo": grpo, "ppo": ppo}.get(job["objective"], on_pairs)(job, arguments_of(job, setting)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
