"""Two steps of TRL 1.12's PPO, which has its losses inline. Prints the tensors of its last update as JSON."""

import inspect
import json
import sys

from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer

NAMES = (
    *("logprobs", "ref_logprobs", "values", "scores", "advantages", "returns", "padding_mask"),
    *("micro_batch_inds", "new_logprobs", "vpred", "pg_loss", "vf_loss", "pg_clipfrac"),
)
policy, judge, output = sys.argv[1:]
tokenizer, seen = AutoTokenizer.from_pretrained(policy), []
prompts = Dataset.from_list([{"input_ids": [1, 50 + n, 70 + n]} for n in range(6)])
settings = {"response_length": 7, "num_ppo_epochs": 3, "learning_rate": 3e-3, "kl_coef": 0.3, "gamma": 0.9}
config = PPOConfig(
    output,
    total_episodes=12,
    per_device_train_batch_size=6,
    num_sample_generations=0,
    bf16=False,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    **settings,
)
models = [AutoModelForCausalLM.from_pretrained(policy) for _ in range(2)]
reward, critic = (AutoModelForSequenceClassification.from_pretrained(judge) for _ in range(2))
trainer = PPOTrainer(config, tokenizer, *models, reward, prompts, critic, eval_dataset=prompts)


def look(*_):
    (known,) = (each.frame.f_locals for each in inspect.stack(0) if "pg_loss" in each.frame.f_locals)
    clipped = (known["pg_losses2"] > known["pg_losses"]).float().mean()
    seen.append({name: (known | {"pg_clipfrac": clipped})[name].tolist() for name in NAMES})


register_optimizer_step_pre_hook(look)
trainer.train()
print(json.dumps(seen[-1]))
