"""An axolotl YAML. `keys` gives each key its fate, and the other modules hold the rules that combine several."""

from collections.abc import Sequence

from surefit.compat.axolotl import datasets, model, objective, train
from surefit.compat.axolotl.ignored import UNREAD, AxolotlKeys, table_for
from surefit.compat.axolotl.keys import KEYS
from surefit.compat.merged_settings import Ledger
from surefit.config import Draft


def translate(file: Draft, ledger: Ledger, overrides: Sequence[str]) -> None:
    """`overrides` are of our keys."""
    given = AxolotlKeys(ledger, file, table_for(file.values))
    model.translate(given)
    further = datasets.translate(given, file, objective.translate(given), Draft({}).overridden(overrides))
    train.translate(given, file, overrides)
    ledger.override([*overrides, *further])
    train.translate_evaluation(given)
    given.close(UNREAD)


__all__ = ["KEYS", "translate"]
