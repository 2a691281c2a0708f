"""One attempt at a run: from starting its ranks to a verdict, with none of them left."""

import select
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from surefit.core.events import Emit, Note
from surefit.launcher.channel import Wire
from surefit.launcher.child_processes import Descendants
from surefit.launcher.rank_process import Watched
from surefit.launcher.rank_status import Sighting
from surefit.launcher.shared_status import Board
from surefit.launcher.signal_relay import reaped_if_we_die, suspended_with_us
from surefit.launcher.spawn import start_ranks
from surefit.launcher.topology import Launch
from surefit.launcher.verdict import failure, is_in_trouble, stall
from surefit.training.job import Job
from surefit.training.result import RunResult
from surefit.training.signals import REWARD_GRACE_SECONDS, SignalHandler

SECONDS_BETWEEN_LOOKS = 0.3
LONGEST_LOOK = 2.0  # a longer one means that we were suspended, and says nothing of the ranks
# How long the first report waits for others that may explain it.
GRACE_SECONDS = 1.0
BROKEN_LINK_GRACE_SECONDS = 6.0
SILENCE_BEHIND_A_BROKEN_LINK = 4.0
# After an interrupt, a reward function that will not be cut short is waited for this long.
DEAF_REWARD_SECONDS = REWARD_GRACE_SECONDS + 10


class Watch:
    def __init__(self, job: Job, launch: Launch, board: Board | None, interrupts: SignalHandler, emit: Emit) -> None:
        self.own: list[Sighting] = []
        self._job = job
        self._launch = launch
        self._board = board
        self._interrupts = interrupts
        self._emit = emit
        self._ranks: list[Watched] = []
        self._advances: dict[int, int] = {}
        self._idle = 0.0  # since any rank got anywhere
        self._since_trouble = 0.0
        self._since_done = 0.0
        self._since_signal = 0.0
        self._limit = float("inf")

    def run(self, attempt: str) -> RunResult:
        with tempfile.TemporaryDirectory(prefix="surefit-") as scratch:
            wires = [Wire(Path(scratch), placement.rank) for placement in self._launch.placements]
            wires[0].job.write_text(self._job.to_json(), encoding="utf-8")
            shows = self._launch.first.local_rank == 0  # one rank speaks for each machine
            descendants, followed = Descendants(Path(scratch)), []
            try:
                self._ranks = [Watched(wire, self._emit if shows and wire is wires[0] else None) for wire in wires]
                for rank, child in zip(self._ranks, start_ranks(self._launch, Path(scratch), attempt), strict=True):
                    rank.follow(child)
                    followed.append(rank.process)
                with reaped_if_we_die(self._ranks, scratch), suspended_with_us(self._ranks):
                    ending = self._until_verdict(lambda: descendants.note(followed))
                received = self._interrupts.received
                return replace(ending, signal=received) if received and ending.status == "interrupted" else ending
            finally:
                descendants.note(followed)
                for rank in self._ranks:
                    rank.kill()
                descendants.kill()
                for rank in self._ranks:
                    if not rank.close():
                        self._emit(Note(f"pid {rank.sighting.pid} has outlived SIGKILL, inside the kernel", True))

    def _until_verdict(self, note_descendants: Callable[[], None]) -> RunResult:
        passed_on, looked = False, time.monotonic()
        while True:
            pipes = {rank.pipe: rank for rank in self._ranks}
            while (left := looked + SECONDS_BETWEEN_LOOKS - time.monotonic()) > 0:
                for pipe in select.select(list(pipes), [], [], left)[0]:
                    pipes[pipe].read()
            if self._interrupts.received and not passed_on:
                passed_on = True
                for rank in self._ranks:
                    rank.signal(signal.SIGTERM)  # a rank that is still importing would print a traceback for SIGINT
            note_descendants()
            now = time.monotonic()
            seconds, looked = min(now - looked, LONGEST_LOOK), now
            if verdict := self._judge(self._look(seconds), seconds):
                return verdict

    def _look(self, seconds: float) -> list[Sighting]:
        self.own = seen = [rank.look(seconds, self._limit) for rank in self._ranks]
        if self._board:
            self._board.post(self.own)
            broken = any(rank.ending and rank.ending.code == "link-lost" for rank in self.own)
            seen = self.own + self._board.look(seconds, SILENCE_BEHIND_A_BROKEN_LINK if broken else self._limit)
        advances, watchdog = {rank.rank: rank.advances for rank in seen}, self._job.config.watchdog
        self._idle, self._advances = self._idle + seconds if advances == self._advances else 0.0, advances
        if watchdog.enabled:
            asked = watchdog.stall_seconds
            self._limit = max(rank.patience for rank in seen) if asked == "auto" else asked
        if self._idle > self._limit * 0.6:
            for rank in self._ranks:
                rank.ask_for_stack()
        return sorted(seen, key=lambda rank: rank.rank)

    def _judge(self, seen: list[Sighting], seconds: float) -> RunResult | None:
        size = self._launch.first.size
        posted = [peer.verdict for peer in self._board.peers.values() if peer.verdict] if self._board else []
        if verdict := next((verdict for verdict in posted if verdict.status != "done"), None):
            return verdict
        if all(rank.ending and rank.ending.status == "done" for rank in self.own):
            # Ending our ranks at once could cut off the last message to the others.
            self._since_done += seconds
            everyone = sum(bool(rank.ending) for rank in seen) == size
            return self.own[0].ending if everyone or self._since_done > BROKEN_LINK_GRACE_SECONDS else None
        if troubled := [rank for rank in seen if is_in_trouble(rank)]:
            self._since_trouble += seconds
            only_links = all(rank.ending and rank.ending.code == "link-lost" for rank in troubled)
            grace = BROKEN_LINK_GRACE_SECONDS if only_links else 0 if len(troubled) == size else GRACE_SECONDS
            return failure(seen, size, self._interrupts.received) if self._since_trouble >= grace else None
        if self._interrupts.received:
            self._since_signal += seconds
            # Before the first step there is nothing to save, and a rank that waits for others cannot act on a signal.
            if self._since_signal > GRACE_SECONDS and not any(rank.begun for rank in seen):
                return RunResult("interrupted", signal=self._interrupts.received)
            calls = [rank.seconds_since_tick for rank in self._ranks if rank.sighting.answers]
            if min(self._since_signal, max(calls, default=0)) > DEAF_REWARD_SECONDS:
                self._emit(Note("a reward function does not return, so steps since the last checkpoint are lost", True))
                return RunResult("interrupted", max(rank.step for rank in seen), True, signal=self._interrupts.received)
        return stall(seen, size, self._idle, self._launch.first.address) if self._idle > self._limit else None
