# LoRA on 8-bit weights, with raw text cut into blocks. EleutherAI/gpt-neox-20b takes the same settings.
model: {name: facebook/opt-125m, quantize: int8}
adapter: {type: lora, rank: 16, alpha: 32, dropout: 0.05}
data: {train: stanfordnlp/imdb, format: text, blocks: true, max_length: 1024}
train: {batch_size: 8, recompute: true}
output: runs/lora-8bit
