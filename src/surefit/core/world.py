"""The ranks of a run, and the one way in which they exchange plain values."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness

Value = TypeVar("Value")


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
    exchange: Callable[[bytes], list[bytes]] = lambda own: [own]  # an all-gather of bytes
    introduction: str = ""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def local_ranks(self) -> list[int]:
        """The ranks on this machine."""
        hosts = [member.host for member in self.members] or [""]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    def gather(self, purpose: str, value: Value) -> list[Value]:
        """Every rank's value, by way of JSON. Ranks that came for different purposes are told so."""
        if self.size == 1:
            return [value]
        with liveness.waiting(purpose):
            sent = [json.loads(text) for text in self.exchange(json.dumps([purpose, value]).encode())]
        if any(theirs != purpose for theirs, _ in sent):
            saw = "\n".join(f"rank {rank}: {theirs}" for rank, (theirs, _) in enumerate(sent))
            hint = "every machine needs the same config, data and version of surefit; if they have, please report this"
            raise Diagnosis("ranks-disagree", "the ranks are in different collectives", saw=saw, help=hint)
        return [theirs for _, theirs in sent]

    def first_of(self, purpose: str, own: Value | None) -> Value | None:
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
    def local_main_first(self, purpose: str) -> Iterator[None]:
        """One rank of each machine goes first, and leaves its work in a cache for the rest."""
        first = self.rank == self.local_ranks[0]
        if not first:
            self.wait(purpose)
        yield
        if first:
            self.wait(purpose)


ALONE = World()
