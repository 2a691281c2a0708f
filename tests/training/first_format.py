"""Run with the source of format 1 on PYTHONPATH. Trains each config unbroken, and again up to a SIGTERM at step 2."""

import json
import signal
import sys
from contextlib import suppress
from datetime import datetime

from surefit.events import Stepped  # its name in the source of format 1
from transformers.utils import chat_template_utils

from surefit.api import train_with


class LastWinter(datetime):
    @classmethod
    def now(cls):
        return cls(2026, 1, 31)


def stop_at_two(event):
    if isinstance(event, Stepped) and event.step == 2:
        signal.raise_signal(signal.SIGTERM)


chat_template_utils.datetime = LastWinter
for config in json.loads(sys.argv[1]):
    train_with(config | {"output": config["output"] + "-unbroken"}, [], lambda event: None)
    with suppress(KeyboardInterrupt):
        train_with(config, [], stop_at_two)
