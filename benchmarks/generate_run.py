"""Samples each step's answers of a GRPO job with transformers' `generate`, through a peft adapter."""

import json
import sys
import time
from typing import Any

from transformers import AutoTokenizer

from benchmarks.peers import model_of, report, rows_of


def main(job: dict[str, Any]) -> None:
    model, tokenizer = model_of(job).eval(), AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    prompts, size = [row["prompt"] for row in rows_of(job)], max(1, job["batch_size"] // job["group_size"])
    lengths = {key: job[key] for key in ("min_new_tokens", "max_new_tokens")}
    marks = [time.time()]
    for step in range(job["steps"]):
        batch = tokenizer(prompts[step * size :][:size], padding=True, return_tensors="pt", return_token_type_ids=False)
        model.generate(
            **batch.to(model.device), do_sample=True, top_k=0, num_return_sequences=job["group_size"], **lengths
        ).tolist()
        marks.append(time.time())
    report(model, marks, [])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
