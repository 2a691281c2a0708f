"""Reads the VALUE of a KEY=VALUE override. For a key that takes text, what was typed is that text."""

from typing import Any

import yaml

from surefit.config.scalars import NULL, TEXT, Takes, construct
from surefit.config.sections import Key


def override_value(key: Key, typed: str) -> Any:
    """Raises YAML's error if the key takes no text and the value is not YAML."""
    takes = Takes.at(key)
    if not (takes.text or takes.anything):
        return construct(yaml.compose(typed, yaml.SafeLoader), takes)
    if typed in ("", "null"):
        return None
    node = _whole_node(typed)
    return construct(node, takes) if node and _is_meant_as_yaml(node, takes) else typed


def _whole_node(typed: str) -> yaml.Node | None:
    """Returns None if it is not YAML, or if YAML would leave out a part, such as a comment, an anchor or a tag."""
    try:
        node: yaml.Node | None = yaml.compose(typed, yaml.SafeLoader)
    except yaml.YAMLError:
        return None
    if not node or typed[node.start_mark.index : node.end_mark.index] != typed.strip():
        return None
    return None if typed.strip().startswith(("&", "!")) else node


def _is_meant_as_yaml(node: yaml.Node, takes: Takes) -> bool:
    if isinstance(node, yaml.SequenceNode):
        return bool(node.flow_style) and (takes.lists or takes.anything)
    if isinstance(node, yaml.MappingNode):
        # `{text}` is a placeholder. A section is empty, or has a colon after one of its keys.
        is_section = not node.value or any(value.tag != NULL or value.value for _, value in node.value)
        return bool(node.flow_style) and is_section and (takes.mappings or takes.anything)
    assert isinstance(node, yaml.ScalarNode)
    if node.style:
        return node.style in "'\""
    return not takes.only_text and node.tag != TEXT
