from surefit.api import check_with
from surefit.cli.reporting import ConfigFile, Overrides, reported
from surefit.events import Note
from surefit.ranks.placement import launched_rank


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Do all that train does before its first step, and print the plan."""
    with reported() as terminal:
        plan = check_with(config, overrides or [], terminal)
        if not launched_rank():
            terminal(Note("checked: this run can start"))
    if not launched_rank():
        print(plan)
