"""Reads YAML by the schema, so that text stays text where YAML alone would see a number, a date or a truth value."""

import re
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import yaml
from pydantic import BaseModel

from surefit.config.data import Source
from surefit.config.schema import Config
from surefit.config.sections import Key

TEXT, NULL, MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
OCTAL_OR_BASE_60 = r"[-+]?0\d+|.*:.*"  # YAML 1.1 reads 010 as 8, and 1:30 as 90


class Takes(NamedTuple):
    """The types that a key takes. One that is not in the schema takes none."""

    types: tuple[Any, ...]

    @classmethod
    def of(cls, *annotations: Any) -> "Takes":
        types: list[Any] = []
        for each in annotations:
            if get_origin(each) is Annotated:
                types += cls.of(get_args(each)[0]).types
            elif get_origin(each) in (Union, UnionType):
                types += cls.of(*get_args(each)).types
            elif get_origin(each) is list:  # one item stands for a list of it
                types += [each, *cls.of(*get_args(each)).types]
            elif each is Source:  # its path alone stands for it
                types += [each, str]
            elif each is not NoneType:
                types.append(each)
        return cls(tuple(types))

    @classmethod
    def at(cls, key: Key) -> "Takes":
        takes = cls.of(Config)
        for part in key:
            takes = takes.item if takes.lists and part.isdecimal() else takes.under(part)
        return takes

    def under(self, name: str) -> "Takes":
        if name == "stages" and Config in self.types:
            return Takes.of(dict[str, Config])
        fields = [each.model_fields[name].annotation for each in self._sections if name in each.model_fields]
        return Takes.of(*fields, *(get_args(each)[1] for each in self._generic(dict)))

    @property
    def item(self) -> "Takes":
        return Takes.of(*(get_args(each)[0] for each in self._generic(list)))

    @property
    def names(self) -> "Takes":
        """What the keys of its mapping are, where the user chooses them."""
        return Takes.of(*(get_args(each)[0] for each in self._generic(dict)))

    @property
    def text(self) -> bool:
        return str in self.types

    @property
    def only_text(self) -> bool:
        return self.text and not any(each in (bool, int, float) for each in self.types)

    @property
    def anything(self) -> bool:
        return Any in self.types

    @property
    def lists(self) -> bool:
        return bool(self._generic(list))

    @property
    def mappings(self) -> bool:
        return bool(self._sections or self._generic(dict))

    @property
    def _sections(self) -> list[type[BaseModel]]:
        return [each for each in self.types if isinstance(each, type) and issubclass(each, BaseModel)]

    def _generic(self, kind: type) -> list[Any]:
        return [each for each in self.types if get_origin(each) is kind]


def construct(node: yaml.Node | None, takes: Takes) -> Any:
    return None if node is None else yaml.SafeLoader("").construct_document(_retagged(node, takes))


def _retagged(node: yaml.Node, takes: Takes) -> yaml.Node:
    """Returns a copy, since an anchor may put one node under keys of different types."""
    if not takes.types or takes.anything:
        return node
    marks = node.start_mark, node.end_mark
    if isinstance(node, yaml.MappingNode):
        pairs = [
            (name, _merged(value, takes))
            if name.tag == MERGE
            else (_retagged(name, takes.names), _retagged(value, takes.under(str(name.value))))
            for name, value in node.value
        ]
        return yaml.MappingNode(node.tag, pairs, *marks)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_retagged(item, takes.item) for item in node.value], *marks)
    is_misread = node.tag in NUMBERS and re.fullmatch(OCTAL_OR_BASE_60, node.value)
    is_date = takes.text and node.tag.endswith(":timestamp")
    is_guessed = node.tag.endswith((":bool", ":int", ":float", ":value", ":merge"))
    if is_misread or is_date or (takes.only_text and is_guessed):
        return yaml.ScalarNode(TEXT, node.value, *marks)
    return node


def _merged(node: yaml.Node, takes: Takes) -> yaml.Node:
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_retagged(item, takes) for item in node.value])
    return _retagged(node, takes)
