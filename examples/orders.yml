# Teaches a small base model to write a café order as JSON. The orders are synthetic, made from a few sentence frames.
model:
  name: HuggingFaceTB/SmolLM2-135M
adapter:
  type: lora
  rank: 16
data:
  train: examples/orders.jsonl
  eval_share: 0.1
train:
  epochs: 3
  batch_size: 8
  sample_prompts:
    - Two large mochas with oat milk, please.
optimizer:
  lr: 1.0e-3
  warmup_steps: 2
output: runs/orders
