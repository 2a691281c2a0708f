"""One SFT run of transformers' own Trainer, with peft if the job has an adapter, and with Liger if asked."""

import json
import sys
from typing import Any

from transformers import AutoTokenizer, DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer, TrainingArguments

from benchmarks.peers import arguments_of, in_order, model_of, rows_of, train


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    tokenizer, padding_free = AutoTokenizer.from_pretrained(job["model"]), setting.pop("padding_free", False)
    collator = DataCollatorWithFlattening() if padding_free else DataCollatorForSeq2Seq(tokenizer)
    arguments = TrainingArguments(**arguments_of(job, setting), **in_order(job))
    train(Trainer(model_of(job, padding_free), arguments, collator, rows_of(job), processing_class=tokenizer))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
