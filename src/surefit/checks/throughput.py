"""That a step is large enough for the GPUs that share it."""

import math

from surefit.config import Config
from surefit.core.reporter import Reporter
from surefit.data.steps import Steps

TOKENS_TO_FILL_A_GPU = 2048  # with fewer, it finishes each kernel before the host has launched the next


def warn_of_idle_gpus(config: Config, steps: Steps, ranks: int, reporter: Reporter) -> None:
    """The batch is never raised to suit the hardware, since that would train another model."""
    train, answers, new_tokens = config.train, config.objective.answers_per_prompt, config.objective.new_tokens
    if train.device != "cuda" or ranks == 1:
        return
    each = answers * (steps.extent().tokens / steps.total + (train.batch_size or 0) * new_tokens) / ranks
    if each >= TOKENS_TO_FILL_A_GPU:
        return
    key, now = ("batch_size", train.batch_size) if train.batch_size else ("batch_tokens", train.batch_tokens or 0)
    enough = math.ceil(now * TOKENS_TO_FILL_A_GPU / each / ranks) * ranks
    fewer = max(1, int(each * ranks / TOKENS_TO_FILL_A_GPU))
    reporter.warn(
        f"a step gives each of the {ranks} GPUs about {each:,.0f} tokens, so they will mostly wait; "
        f"train.{key}={enough} would fill them, in fewer and larger steps, and this batch has work for {fewer}"
    )
