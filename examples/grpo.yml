# Rewards answers that are like an order's JSON. The model sees only the instructions.
model: {name: HuggingFaceTB/SmolLM2-135M}
adapter: {type: lora}
data: {train: examples/orders.jsonl, eval_share: 0.1}
objective:
  type: grpo
  rewards: [{function: "examples/rewards.py:likeness"}]
  group_size: 4
  max_new_tokens: 32
train: {steps: 20, batch_size: 4}
optimizer: {lr: 5.0e-4}
output: runs/grpo
