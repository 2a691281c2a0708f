"""The ranks of a run, and the one way in which they exchange plain values."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from surefit.diagnoses import Diagnosis
from surefit.events.pulse import pulse

Value = TypeVar("Value")
FRAME_BYTES = 512


def equal_part(count: int, parts: int, index: int) -> tuple[int, int]:
    """Where one part starts and stops, as FSDP2 and ZeRO-3 cut: all of one size, until the elements run out."""
    size = -(-count // parts)
    return min(count, size * index), min(count, size * (index + 1))


class Member(NamedTuple):
    host: str
    pid: int
    device: str


@dataclass(frozen=True)
class World:
    """By default, one process alone. Every rank calls the same methods in the same order."""

    rank: int = 0
    size: int = 1
    members: tuple[Member, ...] = ()
    control: Any = None  # a gloo group: waiting in it neither spins nor holds up a GPU
    introduction: str = ""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this machine."""
        hosts = [member.host for member in self.members] or [""]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    def gather(self, purpose: str, value: Value) -> list[Value]:
        """Every rank's value, by way of JSON. Ranks that came for different purposes are told so."""
        if self.size == 1:
            return [value]
        with pulse.waiting(purpose):
            sent = [json.loads(text) for text in self._exchange(json.dumps([purpose, value]).encode())]
        if any(theirs != purpose for theirs, _ in sent):
            saw = "\n".join(f"rank {rank}: {theirs}" for rank, (theirs, _) in enumerate(sent))
            hint = "every machine needs the same config, data and version of surefit; if they have, please report this"
            raise Diagnosis("ranks-disagree", "the ranks are in different collectives", saw=saw, help=hint)
        return [theirs for _, theirs in sent]

    def first_finding(self, purpose: str, own: Value | None) -> Value | None:
        """That of the lowest rank that has one."""
        return next(filter(None, self.gather(purpose, own)), None)

    def wait(self, purpose: str) -> None:
        self.gather(purpose, None)

    def require_same(self, what: str, facts: dict[str, Any], hint: str) -> None:
        first, *others = self.gather(f"comparing {what}", facts)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    saw = f"{name} is {first.get(name)} on rank 0, and {theirs.get(name)} on rank {rank}"
                    raise Diagnosis("ranks-disagree", f"the ranks differ in {what}", saw=saw, help=hint, rank=rank)

    @contextmanager
    def one_first(self, purpose: str) -> Iterator[None]:
        """One rank of each machine goes first, and leaves its work in a cache for the rest."""
        first = self.rank == self.neighbours[0]
        if not first:
            self.wait(purpose)
        yield
        if first:
            self.wait(purpose)

    def _exchange(self, text: bytes) -> list[bytes]:
        """The first round has a fixed size, since gloo aborts the process if sizes differ."""
        frames = self._frames(len(text).to_bytes(8) + text[:FRAME_BYTES], 8 + FRAME_BYTES)
        lengths = [int.from_bytes(frame[:8]) for frame in frames]
        texts = self._frames(text, max(lengths)) if max(lengths) > FRAME_BYTES else [frame[8:] for frame in frames]
        return [text[:length] for text, length in zip(texts, lengths, strict=True)]

    def _frames(self, content: bytes, size: int) -> list[bytes]:
        frames = list(torch.empty(self.size, size, dtype=torch.uint8))
        own = torch.frombuffer(bytearray(content.ljust(size)), dtype=torch.uint8)
        dist.all_gather(frames, own, self.control)
        return [frame.numpy().tobytes() for frame in frames]


ALONE = World()
