"""Reads YAML by the schema, so that text stays text where YAML alone would see a number, a date or a boolean."""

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
OCTAL_OR_BASE_60 = r"[-+]?0\d+|.*:.*"  # YAML 1.1 reads 010 as 8, and 1:30 as 90.


class KeyTypes(NamedTuple):
    """These are the types that a key accepts. A key that is not in the schema accepts none."""

    types: tuple[Any, ...]

    @classmethod
    def of(cls, *annotations: Any) -> "KeyTypes":
        types: list[Any] = []
        for each in annotations:
            if get_origin(each) is Annotated:
                types += cls.of(get_args(each)[0]).types
            elif get_origin(each) in (Union, UnionType):
                types += cls.of(*get_args(each)).types
            elif get_origin(each) is list:  # A single item may be written in place of a list.
                types += [each, *cls.of(*get_args(each)).types]
            elif each is Source:  # A bare path may be written in place of a source.
                types += [each, str]
            elif each is not NoneType:
                types.append(each)
        return cls(tuple(types))

    @classmethod
    def at(cls, key: Key) -> "KeyTypes":
        accepted = cls.of(Config)
        for part in key:
            accepted = accepted.item if accepted.generic(list) and part.isdecimal() else accepted.under(part)
        return accepted

    def under(self, name: str) -> "KeyTypes":
        if name == "stages" and Config in self.types:
            return KeyTypes.of(dict[str, Config])
        fields = [each.model_fields[name].annotation for each in self.sections if name in each.model_fields]
        return KeyTypes.of(*fields, *(get_args(each)[1] for each in self.generic(dict)))

    @property
    def item(self) -> "KeyTypes":
        return KeyTypes.of(*(get_args(each)[0] for each in self.generic(list)))

    @property
    def dict_key(self) -> "KeyTypes":
        return KeyTypes.of(*(get_args(each)[0] for each in self.generic(dict)))

    @property
    def only_text(self) -> bool:
        return str in self.types and not any(each in (bool, int, float) for each in self.types)

    @property
    def sections(self) -> list[type[BaseModel]]:
        return [each for each in self.types if isinstance(each, type) and issubclass(each, BaseModel)]

    def generic(self, kind: type) -> list[Any]:
        return [each for each in self.types if get_origin(each) is kind]


def construct(node: yaml.Node | None, accepted: KeyTypes) -> Any:
    return None if node is None else yaml.SafeLoader("").construct_document(_retagged(node, accepted))


def _retagged(node: yaml.Node, accepted: KeyTypes) -> yaml.Node:
    """Return a retagged copy, since an anchor may put one node under keys of different types."""
    if not accepted.types or Any in accepted.types:
        return node
    marks = node.start_mark, node.end_mark
    if isinstance(node, yaml.MappingNode):
        pairs = [
            (name, _merged(value, accepted))
            if name.tag == MERGE
            else (_retagged(name, accepted.dict_key), _retagged(value, accepted.under(str(name.value))))
            for name, value in node.value
        ]
        return yaml.MappingNode(node.tag, pairs, *marks)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_retagged(item, accepted.item) for item in node.value], *marks)
    is_misread = node.tag in NUMBERS and re.fullmatch(OCTAL_OR_BASE_60, node.value)
    is_date = str in accepted.types and node.tag.endswith(":timestamp")
    is_guessed = node.tag.endswith((":bool", ":int", ":float", ":value", ":merge"))
    if is_misread or is_date or (accepted.only_text and is_guessed):
        return yaml.ScalarNode(TEXT, node.value, *marks)
    return node


def _merged(node: yaml.Node, accepted: KeyTypes) -> yaml.Node:
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_retagged(item, accepted) for item in node.value])
    return _retagged(node, accepted)


def override_value(key: Key, typed: str) -> Any:
    """Read the VALUE of KEY=VALUE. A key that takes text gets what was typed; for any other, it must be YAML."""
    accepted = KeyTypes.at(key)
    if str not in accepted.types and Any not in accepted.types:
        return construct(yaml.compose(typed, yaml.SafeLoader), accepted)
    if typed in ("", "null"):
        return None
    try:
        node = yaml.compose(typed, yaml.SafeLoader)
    except yaml.YAMLError:
        return typed
    return construct(node, accepted) if node and _is_meant_as_yaml(typed, node, accepted) else typed


def _is_meant_as_yaml(typed: str, node: yaml.Node, accepted: KeyTypes) -> bool:
    if typed[node.start_mark.index : node.end_mark.index] != typed.strip() or typed.strip().startswith(("&", "!")):
        return False  # YAML would drop a part of it, such as a comment, an anchor or a tag.
    if isinstance(node, yaml.SequenceNode):
        return bool(node.flow_style and (accepted.generic(list) or Any in accepted.types))
    if isinstance(node, yaml.MappingNode):
        # `{text}` is a placeholder. A section is empty, or has a colon after one of its keys.
        is_section = not node.value or any(value.tag != NULL or value.value for _, value in node.value)
        return bool(
            node.flow_style and is_section and (accepted.sections or accepted.generic(dict) or Any in accepted.types)
        )
    assert isinstance(node, yaml.ScalarNode)
    return node.style in "'\"" if node.style else not accepted.only_text and node.tag != TEXT
