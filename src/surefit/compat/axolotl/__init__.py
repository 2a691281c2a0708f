"""Translates an axolotl YAML file. `keys` has the rule for each key; the other modules combine several keys."""

from collections.abc import Sequence

from surefit.compat.axolotl import datasets, model, objective, train
from surefit.compat.axolotl.ignored import UNREAD, AxolotlKeyReader, rules_for
from surefit.compat.axolotl.keys import KEYS
from surefit.compat.merger import Merger
from surefit.config import Draft


def translate(file: Draft, merger: Merger, overrides: Sequence[str]) -> None:
    """The `overrides` name our keys, not axolotl's."""
    reader = AxolotlKeyReader(merger, file, rules_for(file.values))
    model.translate(reader)
    further = datasets.translate(reader, file, objective.translate(reader), Draft({}).overridden(overrides))
    train.translate(reader, file, overrides)
    merger.override([*overrides, *further])
    train.translate_evaluation(reader)
    reader.ignore_rest(UNREAD)


__all__ = ["KEYS", "translate"]
