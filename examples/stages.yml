# SFT, then a reward model, then PPO against it. In the synthetic pairs, an order's JSON is preferred to chatter or to a slip.
model:
  name: HuggingFaceTB/SmolLM2-135M
adapter:
  type: lora
data:
  eval_share: 0.1
train:
  batch_size: 8
optimizer:
  lr: 1.0e-3
stages:
  sft:
    data: {train: examples/orders.jsonl}
  judge:
    data: {train: examples/order_pairs.jsonl}
    objective: {type: reward, center_weight: 0.01}
    train: {epochs: 2}
    optimizer: {lr: 3.0e-4}
  ppo:
    data: {train: examples/orders.jsonl}
    objective: {type: ppo, max_new_tokens: 32, passes: 2}
    optimizer: {lr: 1.0e-4}
output: runs/stages
