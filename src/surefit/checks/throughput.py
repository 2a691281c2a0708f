"""Checks that a step is large enough to keep all its GPUs busy."""

import math

from surefit.config import Config
from surefit.core.reporter import Reporter
from surefit.data.steps import Steps

TOKENS_TO_FILL_A_GPU = 2048  # With fewer, a GPU finishes each kernel before the host has launched the next.


def warn_of_idle_gpus(config: Config, steps: Steps, ranks: int, reporter: Reporter) -> None:
    """Only warn, because raising the batch to suit the hardware would train a different model."""
    train, answers, new_tokens = config.train, config.objective.answers_per_prompt, config.objective.new_tokens
    if train.device != "cuda" or ranks == 1:
        return
    tokens_per_gpu = (
        answers * (steps.token_counts().tokens / steps.total + (train.batch_size or 0) * new_tokens) / ranks
    )
    if tokens_per_gpu >= TOKENS_TO_FILL_A_GPU:
        return
    key, now = ("batch_size", train.batch_size) if train.batch_size else ("batch_tokens", train.batch_tokens or 0)
    enough = math.ceil(now * TOKENS_TO_FILL_A_GPU / tokens_per_gpu / ranks) * ranks
    fewer = max(1, int(tokens_per_gpu * ranks / TOKENS_TO_FILL_A_GPU))
    reporter.warn(
        f"a step gives each of the {ranks} GPUs about {tokens_per_gpu:,.0f} tokens, so they will mostly wait; "
        f"train.{key}={enough} would fill them, in fewer and larger steps; the present batch fills about {fewer}"
    )
