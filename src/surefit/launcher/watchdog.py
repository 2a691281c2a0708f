"""The watchdog runs one attempt: it starts the ranks, polls them until there is a verdict, and then kills them."""

import os
import select
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from surefit.core.events import Emit, Note
from surefit.launcher.channel import JOB_FILE, Channel
from surefit.launcher.child_processes import Descendants, reap_on_parent_death
from surefit.launcher.rank_process import RankProcess
from surefit.launcher.rank_status import RankStatus
from surefit.launcher.shared_status import SharedStatus
from surefit.launcher.spawn import start_ranks
from surefit.launcher.topology import Launch
from surefit.launcher.verdict import diagnose_failure, diagnose_stall
from surefit.training.job import Job
from surefit.training.result import RunResult
from surefit.training.signals import REWARD_GRACE_SECONDS, SignalHandler, signal_handlers

POLL_SECONDS = 0.3
MAX_POLL_SECONDS = 2.0  # A longer gap means that this process was suspended, which says nothing about the ranks.
# The first report of a failure waits this long for others that may explain it.
GRACE_SECONDS = 1.0
LOST_LINK_GRACE_SECONDS = 6.0
LOST_LINK_SILENCE_SECONDS = 4.0  # Once a link is lost, a supervisor that is silent for this long is unreachable.
REWARD_KILL_SECONDS = REWARD_GRACE_SECONDS + 10  # A reward function that ignores an interrupt is killed after this.


class Watchdog:
    def __init__(
        self, job: Job, launch: Launch, shared: SharedStatus | None, signals: SignalHandler, emit: Emit
    ) -> None:
        self._job, self._launch, self._shared, self._signals, self._emit = job, launch, shared, signals, emit
        self.local_statuses: list[RankStatus] = []
        self._ranks: list[RankProcess] = []
        self._progress: dict[int, int] = {}
        self._since_progress = self._since_failure = self._since_done = self._since_signal = 0.0  # in seconds
        self._stall_limit = float("inf")

    def run(self, attempt_id: str) -> RunResult:
        with tempfile.TemporaryDirectory(prefix="surefit-") as scratch:
            folder, descendants = Path(scratch), Descendants(Path(scratch))
            (folder / JOB_FILE).write_text(self._job.to_json(), encoding="utf-8")
            try:
                for placement in self._launch.placements:  # Only the first rank of each machine shows its events.
                    emit = None if placement.local_rank else self._emit
                    self._ranks.append(RankProcess(Channel(folder, placement.rank), emit))
                for rank, child in zip(self._ranks, start_ranks(self._launch, folder, attempt_id), strict=True):
                    rank.attach(child)
                    descendants.ranks.append(rank.process)
                pids = [rank.status.pid for rank in self._ranks]
                with reap_on_parent_death(pids, folder), signal_handlers([signal.SIGTSTP], self._suspend):
                    result = self._wait_for_verdict(descendants)
                received = self._signals.received
                return replace(result, signal=received) if received and result.status == "interrupted" else result
            finally:
                descendants.refresh()
                for rank in self._ranks:
                    rank.kill_group()
                descendants.kill()
                for rank in self._ranks:
                    if not rank.close():
                        self._emit(Note(f"pid {rank.status.pid} is stuck in the kernel, and survived SIGKILL", True))

    def _signal_ranks(self, number: int) -> None:
        for rank in self._ranks:
            rank.send_signal(number)

    def _suspend(self, *_: object) -> None:
        """Pass Ctrl-Z on to the ranks, which do not get it because each has its own session."""
        self._signal_ranks(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal_ranks(signal.SIGCONT)

    def _wait_for_verdict(self, descendants: Descendants) -> RunResult:
        forwarded_signal, polled_at = False, time.monotonic()
        while True:
            while (remaining := polled_at + POLL_SECONDS - time.monotonic()) > 0:
                for rank in select.select(self._ranks, [], [], remaining)[0]:
                    rank.read_messages()
            if self._signals.received and not forwarded_signal:
                forwarded_signal = True
                self._signal_ranks(signal.SIGTERM)  # A rank that is still importing would print a traceback for SIGINT.
            descendants.refresh()
            now = time.monotonic()
            seconds, polled_at = min(now - polled_at, MAX_POLL_SECONDS), now
            if verdict := self._verdict(self._poll(seconds), seconds):
                return verdict

    def _poll(self, seconds: float) -> list[RankStatus]:
        """Return the status of every rank that is known, on any machine."""
        self.local_statuses = ranks = [rank.poll(seconds, self._stall_limit) for rank in self._ranks]
        if self._shared:
            self._shared.publish(ranks)
            silence_limit = LOST_LINK_SILENCE_SECONDS if any(rank.lost_link for rank in ranks) else self._stall_limit
            ranks = ranks + self._shared.poll(seconds, silence_limit)
        progress, config = {rank.rank: rank.progress for rank in ranks}, self._job.config.watchdog
        self._since_progress = self._since_progress + seconds if progress == self._progress else 0.0
        self._progress = progress
        if config.enabled:
            limit = config.stall_seconds
            self._stall_limit = max(rank.stall_limit for rank in ranks) if limit == "auto" else limit
        if self._since_progress > self._stall_limit * 0.6:
            for rank in self._ranks:
                rank.request_stack_dump()
        return sorted(ranks, key=lambda rank: rank.rank)

    def _verdict(self, ranks: list[RankStatus], seconds: float) -> RunResult | None:
        size, interrupt = self._launch.first.size, self._signals.received
        for peer in self._shared.peers.values() if self._shared else ():
            if peer.verdict and peer.verdict.status != "done":
                return peer.verdict
        if all(rank.result and rank.result.status == "done" for rank in self.local_statuses):
            # Killing the local ranks at once could cut off their last message to the others.
            self._since_done += seconds
            all_ended = sum(bool(rank.result) for rank in ranks) == size
            return self.local_statuses[0].result if all_ended or self._since_done > LOST_LINK_GRACE_SECONDS else None
        if failed := [rank for rank in ranks if rank.has_failed]:
            self._since_failure += seconds
            only_links = all(rank.lost_link for rank in failed)
            grace = LOST_LINK_GRACE_SECONDS if only_links else 0 if len(failed) == size else GRACE_SECONDS
            return diagnose_failure(ranks, size, interrupt) if self._since_failure >= grace else None
        if interrupt:
            self._since_signal += seconds
            # Before the first step there is nothing to save, and a rank that waits for others cannot act on a signal.
            if self._since_signal > GRACE_SECONDS and not any(rank.begun for rank in ranks):
                return RunResult("interrupted", signal=interrupt)
            in_reward = max((rank.seconds_since_tick for rank in self._ranks if rank.status.answers), default=0)
            if min(self._since_signal, in_reward) > REWARD_KILL_SECONDS:
                self._emit(Note("a reward function does not return, so steps since the last checkpoint are lost", True))
                return RunResult("interrupted", max(rank.step for rank in ranks), True, signal=interrupt)
        if self._since_progress > self._stall_limit:
            return diagnose_stall(ranks, size, self._since_progress, self._launch.first.address)
        return None
