from surefit.cli.exit_status import reported
from surefit.cli.options import ConfigFile, Overrides, StageType


def train(config: ConfigFile, overrides: Overrides = None, stage: StageType = None) -> None:
    """Train and export a model. With the same output, resume."""
    from surefit.api import train_with
    from surefit.distributed.placement import launched_rank

    with reported() as terminal:
        summary = train_with(config, overrides or [], terminal, stage)
    if not launched_rank():
        print(summary.model)
