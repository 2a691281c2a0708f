# In the synthetic pairs, an order's JSON is preferred to chatter or to a slip.
model: {name: HuggingFaceTB/SmolLM2-135M}
adapter: {type: lora}
data: {train: examples/order_pairs.jsonl, eval_share: 0.1}
objective: {type: dpo}
train: {epochs: 2, batch_size: 8}
output: runs/dpo
