# A soft prompt for a 7B model on 8 GPUs, under ZeRO-3 with the weights on the host, saved after each epoch.
# To go on with a DeepSpeed JSON that you have, replace `parallel` with {deepspeed_config: ds_config.json}.
model: {name: mistralai/Mistral-7B-v0.1}
adapter: {type: prompt, virtual_tokens: 32}
data: {train: examples/orders.jsonl, max_length: 4096}
train: {epochs: 3, batch_size: 8, precision: bf16, save_every: 1 epoch}
optimizer: {lr: 5.65685424949238e-4, schedule: constant, warmup_shape: log, warmup_steps: 10%, weight_decay: 0.2}
parallel: {engine: deepspeed, zero_stage: 3, offload: all}
output: runs/prompt-tuning-zero3
