"""Defines the base class of every config section, and the types of value that keys take."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path(value: Any) -> Any:
    # pathlib would shorten `./name` to what looks like a Hub id.
    if not isinstance(value, str | os.PathLike):
        return value
    if re.search(r"\0|[^/]{256}|^.{4096}", os.fspath(value)):
        raise ValueError("should be a name that a file can have")
    return os.path.expanduser(value)  # noqa: PTH111


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def as_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from error
    return text


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Count = Annotated[Integer, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(as_list)]
Pattern = Annotated[Name, AfterValidator(as_pattern)]
Patterns = Annotated[list[Pattern], BeforeValidator(as_list)]
Share = Annotated[Number, Field(ge=0, le=1)]
Location = Annotated[Name, BeforeValidator(_path)]
Auto = Literal["auto"]
Key = tuple[str, ...]
Conflicts = Iterator[tuple[str, str]]  # Each item is a key, and why it cannot be combined with the others.
DEFER_CONFLICTS = "defer conflicts"  # A caller that validates with this context lists all conflicts itself afterwards.


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        if info.context is None and (found := [message for _, message in self.faults()]):
            raise ValueError("; ".join(found))
        return self

    def conflicts(self) -> Conflicts:
        yield from ()

    def unused_keys(self) -> Conflicts:
        """Yield the keys that were given but have no effect beside the others. They are refused too."""
        yield from ()

    def faults(self) -> Conflicts:
        yield from self.conflicts()
        yield from self.unused_keys()

    def with_values(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    def without(self, *keys: str) -> Self:
        """Return a copy in which these keys were never given."""
        fields = type(self).model_fields
        copy = self.with_values(**{key: fields[key].get_default() for key in keys})
        copy.model_fields_set.difference_update(keys)
        return copy

    def _given(self, *keys: str) -> list[str]:
        """Return those of the keys that were written, even with their default value."""
        return [key for key in keys if key in self.model_fields_set and getattr(self, key) is not None]


def without_key(values: dict[str, Any], key: Key) -> dict[str, Any]:
    """Return a copy, so that a section shared through a YAML anchor changes in one place only."""
    if key[1:]:
        return values | {key[0]: without_key(values[key[0]], key[1:])}
    return {name: value for name, value in values.items() if name != key[0]}
