"""One TRL run of an SFT job."""

import json
import sys
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import arguments_of, in_order, model_of, rows_of, train


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    trainer = SFTTrainer(
        model=model_of(job, setting.get("padding_free", False)),
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        train_dataset=Dataset.from_list(rows_of(job)),
        args=SFTConfig(max_length=None, **arguments_of(job, setting), **in_order(job)),
    )
    train(trainer)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
