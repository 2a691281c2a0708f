"""A run's state as named tensors and plain values, in a form that does not depend on the parallel layout."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness

T = TypeVar("T")
BYTES_READ_AT_ONE_OPENING = 1 << 23


@dataclass
class State(Generic[T]):
    """A rank saves `TensorShard`s, and loads from `StoredTensor` tensors."""

    tensors: dict[str, T] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, part: Self) -> Self:
        self.tensors |= {f"{name}/{key}": tensor for key, tensor in part.tensors.items()}
        self.values |= {f"{name}/{key}": value for key, value in part.values.items()}
        return self

    def part(self, name: str) -> Self:
        def inside(entries: dict[str, Any]) -> dict[str, Any]:
            return {key[len(name) + 1 :]: value for key, value in entries.items() if key.startswith(f"{name}/")}

        return type(self)(inside(self.tensors), inside(self.values))


class TensorShard(NamedTuple):
    """Consecutive elements of a tensor, in row-major order from `start`."""

    shape: tuple[int, ...]
    start: int
    values: Tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "TensorShard":
        return cls(tuple(tensor.shape), 0, tensor)


class TensorFile:
    """Reads a safetensors file. Opening is slow and what is read stays in memory, so it reopens every few megabytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._opened: Any = None
        self._read = 0

    def elements(self, name: str, part: slice) -> Tensor:
        self._opened = self._opened or safe_open(self._path, "pt")
        values = self._opened.get_tensor(name).view(-1)[part]
        self._read += values.nbytes
        if self._read > BYTES_READ_AT_ONE_OPENING:
            self._opened, self._read = None, 0
        return values


@dataclass
class StoredTensor:
    """A tensor on disk, in one piece or several. Only what is asked for is read."""

    name: str
    shape: tuple[int, ...]
    pieces: list[tuple[int, int, TensorFile]] = field(default_factory=list)  # start, stop, file

    def read(self, start: int, stop: int) -> Tensor:
        found = []
        for first, last, file in sorted(self.pieces, key=lambda piece: piece[0]):
            if first < stop and start < last:
                found.append(file.elements(self.name, slice(max(0, start - first), stop - first)))
        if sum(map(len, found)) != stop - start:
            raise Diagnosis("bad-checkpoint", f"the checkpoint is missing a part of {self.name}")
        liveness.tick()
        return torch.cat(found) if found else torch.empty(0)

    def whole(self) -> Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)


def write_pieces(path: Path, pieces: dict[str, TensorShard]) -> None:
    tensors, partial = {}, {}
    for name, (shape, start, values) in pieces.items():
        is_whole = values.numel() == math.prod(shape)
        tensors[name] = values.detach().reshape(shape if is_whole else -1).contiguous()
        if not is_whole:
            partial[name] = {"shape": shape, "start": start}
    save_file(tensors, path, {"pieces": json.dumps(partial)} if partial else None)


def stored_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        source = TensorFile(path)
        with safe_open(path, "pt") as file:
            partial = json.loads((file.metadata() or {}).get("pieces", "{}"))
            for name in file.offset_keys():
                shape = file.get_slice(name).get_shape()
                place = partial.get(name, {"shape": shape, "start": 0})
                stored = tensors.setdefault(name, StoredTensor(name, tuple(place["shape"])))
                stored.pieces.append((place["start"], place["start"] + math.prod(shape), source))
    return tensors
