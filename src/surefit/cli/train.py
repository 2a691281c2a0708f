from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import ConfigFile, Overrides, StageType


def train(config: ConfigFile, overrides: Overrides = None, stage: StageType = None) -> None:
    """Train and export a model, or resume the run in its output folder."""
    from surefit.api import train_with
    from surefit.distributed.placement import launched_rank

    with exit_on_error() as terminal:
        summary = train_with(config, overrides or [], terminal, stage)
    if not launched_rank():
        print(summary.model)
