# The settings of this run, written by surefit with every `auto` resolved.
model:
  name: /tmp/pytest-of-root/pytest-0/popen-gw0/test_a_fault_in_the_last_stage5/run/sft/model
  quantize: none
  int8_threshold: 6.0
  revision: null
  tokenizer: null
  trust_remote_code: false
  special_tokens: {}
  added_tokens: []
  config: {}
adapter: null
data:
  train: /tmp/pytest-of-root/pytest-0/popen-gw0/judged0/prompts.jsonl
  eval: /tmp/pytest-of-root/pytest-0/popen-gw0/judged0/prompts-eval.jsonl
  eval_share: null
  format: prompts
  fields: {}
  prefix: ''
  chat_template: alpaca
  max_length: 250
  overlong: truncate
  bad_rows: stop
  blocks: false
  text_unit: null
  shuffle: true
  stream: false
objective:
  type: ppo
  rewards:
  - model: /tmp/pytest-of-root/pytest-0/popen-gw0/test_a_fault_in_the_last_stage5/run/reward/model
    label: null
    function: null
    options: {}
    weight: 1.0
  max_new_tokens: 6
  min_new_tokens: 0
  temperature: 1.0
  unfinished_penalty: 0.0
  kl_weight: 0.05
  entropy_weight: 0.0
  clip: 0.2
  passes: 4
  minibatches: 1
  kl_target: null
  kl_horizon: 10000
  critic: /tmp/pytest-of-root/pytest-0/popen-gw0/test_a_fault_in_the_last_stage5/run/reward/model
  critic_lr: 0.001
  value_weight: 0.1
  value_clip: 0.2
  gamma: 1.0
  gae_lambda: 0.95
train:
  epochs: null
  steps: 3
  batch_size: 4
  batch_tokens: null
  micro_batch_tokens: 512
  precision: fp32
  recompute: false
  device: cpu
  seed: 0
  eval_every: null
  save_every: null
  keep_checkpoints: 3
  keep_best: false
  patience: null
  sample_prompts: []
optimizer:
  name: adamw
  lr: 0.001
  schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  clip: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
parallel:
  engine: single
  processes: 1
  zero_stage: 3
  offload: none
  shard_across: null
  deepspeed_config: null
  accelerate_config: null
watchdog:
  enabled: false
  restarts: 0
checks:
  warn: []
  rehearsal: true
output: elsewhere
