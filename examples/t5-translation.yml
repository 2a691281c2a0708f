# T5-11B with Adafactor on 4 GPUs. Most T5 models overflow in fp16, so this is in bf16.
# ZeRO would turn Adafactor into another optimizer, so this is under FSDP2.
# See what fits with: surefit plan google-t5/t5-11b --gpus 4 --gpu-memory 40GB data.max_length=512
model: {name: google-t5/t5-11b}
data:
  train: {path: Helsinki-NLP/opus_books, subset: de-en}
  fields: {source: translation.en, target: translation.de}
  prefix: "translate English to German: "
  max_length: 512
objective: {label_smoothing: 0.1}
train: {batch_size: 32, precision: bf16}
optimizer: {name: adafactor, lr: 1.0e-4}
parallel: {engine: fsdp, processes: 4}
output: runs/t5-translation
