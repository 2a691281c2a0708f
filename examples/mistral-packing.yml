# A model with a sliding window, trained in full on 4 GPUs under ZeRO-3 with 8-bit AdamW.
# Sequences always lie end to end. To count a step in tokens, as axolotl's packing does: train.batch_tokens=16384
model: {name: mistralai/Mistral-7B-Instruct-v0.2, config: {sliding_window: 4096}}
data: {train: dataset.parquet, format: alpaca, max_length: 1024, overlong: drop, eval_share: 0.05}
train: {epochs: 3, batch_size: 16, precision: bf16, recompute: true, eval_every: 0.25 epochs, save_every: 2 epochs}
optimizer: {name: adamw_8bit, lr: 5.0e-6, warmup_steps: 10}
parallel: {engine: deepspeed, zero_stage: 3, processes: 4}
output: runs/mistral-packing
