from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import ConfigFile, Overrides, StageType
from surefit.core.events import Note


def check(config: ConfigFile, overrides: Overrides = None, stage: StageType = None) -> None:
    """Run every check that comes before training, and print the plan."""
    from surefit.api import check_with
    from surefit.distributed.placement import launched_rank

    with exit_on_error() as terminal:
        plan = check_with(config, overrides or [], terminal, stage)
        if not launched_rank():
            terminal(Note("checked: this run can start"))
    if not launched_rank():
        print(plan)
