"""What every section of the config has in common, and the kinds of value that keys take."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ValidationInfo,
    model_validator,
)


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path(value: Any) -> Any:
    # Not pathlib, which would tidy `./name` into what looks like a hub id.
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


Whole = Annotated[int, BeforeValidator(_no_switch)]
Number = Annotated[float, BeforeValidator(_no_switch)]
Count = Annotated[Whole, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(as_list)]
Pattern = Annotated[Name, AfterValidator(as_pattern)]
Patterns = Annotated[list[Pattern], BeforeValidator(as_list)]
Share = Annotated[Number, Field(ge=0, le=1)]
Location = Annotated[Name, BeforeValidator(_path)]
Auto = Literal["auto"]
Key = tuple[str, ...]
Conflicts = Iterator[tuple[str, str]]  # a key, and why it cannot stand beside the others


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
        """Whoever passes a context asks for the conflicts afterwards, in order to list them all."""
        if info.context is None and (found := [message for _, message in self.faults()]):
            raise ValueError("; ".join(found))
        return self

    def conflicts(self) -> Conflicts:
        yield from ()

    def idle_keys(self) -> Conflicts:
        """Yields the keys that were given and that the others leave without effect. They are refused too."""
        yield from ()

    def faults(self) -> Conflicts:
        yield from self.conflicts()
        yield from self.idle_keys()

    def with_values(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    def without(self, *keys: str) -> Self:
        """Returns a copy in which these keys were never given."""
        fields = type(self).model_fields
        copy = self.with_values(**{key: fields[key].get_default() for key in keys})
        copy.model_fields_set.difference_update(keys)
        return copy

    def _given(self, *keys: str) -> list[str]:
        """Returns those that were written, even with their default value."""
        return [key for key in keys if key in self.model_fields_set and getattr(self, key) is not None]


def without_key(values: dict[str, Any], key: Key) -> dict[str, Any]:
    """Returns a copy, so that a section shared through a YAML anchor changes in one place only."""
    if key[1:]:
        return values | {key[0]: without_key(values[key[0]], key[1:])}
    return {name: value for name, value in values.items() if name != key[0]}


def by_type(*types: str) -> Discriminator:
    """Tells sections apart by their key `type`. The first is the default."""

    def type_of(value: Any) -> Any:
        return (value.get("type") or types[0]) if isinstance(value, dict) else getattr(value, "type", None)

    names = ", ".join(map(repr, types[:-1])) + f" or {types[-1]!r}"
    message = f"should be a section whose type is {names}"
    return Discriminator(type_of, custom_error_type="section_type", custom_error_message=message)
