"""Sees a job through: claims its folder, makes its attempts, and leaves the verdict."""

import itertools
import os
import socket
import time
from contextlib import ExitStack

from surefit.core.diagnoses import Diagnosis, Interrupted, describe
from surefit.core.events import Emit, Note
from surefit.distributed.engines.specs import refuse_unfit_world
from surefit.launcher.rank_status import Sighting
from surefit.launcher.shared_status import Board
from surefit.launcher.topology import Launch, own_place, plan_launch, within
from surefit.launcher.verdict import RESTARTABLE
from surefit.launcher.watchdog import Watch
from surefit.training.job import Job
from surefit.training.result import RunResult
from surefit.training.run_folder import RunFolder
from surefit.training.signals import SignalHandler

SECONDS_TO_TAKE_LEAVE = 4.0
SECONDS_TO_WRITE_VERDICT = 8.0

_attempts_with_peers = itertools.count()


def _next_attempt() -> str:
    """It names the keys in a launcher's store, which outlives restarts and serves a script's later runs too."""
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}.{next(_attempts_with_peers)}"


class Supervisor:
    """One for each machine, or under another launcher one for each rank. The one with rank 0 leads."""

    def __init__(
        self, job: Job, emit: Emit, launch: Launch | None = None, interrupts: SignalHandler | None = None
    ) -> None:
        self._launch = launch
        self._has_spokesman = False  # a lower rank on this machine, which prints the verdict
        self._job = job
        self._emit = emit
        self._folder = RunFolder(job.config.output)
        self._interrupts = interrupts or SignalHandler(emit)
        self._leads = (launch.first if launch else own_place(job.config)).rank == 0

    def run(self) -> RunResult:
        """Raises unless the job is done."""
        with self._interrupts.handled(), ExitStack() as claim:
            if self._leads:
                self._claim(claim)
            try:
                launch = self._launch or plan_launch(self._job.config, self._emit)
                refuse_unfit_world(self._job.config, launch.first.size)
            except (Diagnosis, Interrupted) as error:
                self._record(
                    RunResult("interrupted") if isinstance(error, Interrupted) else RunResult.refusal(error), False
                )
                raise
            ending = self._attempts(launch)
        if ending.status != "done":
            verdict = ending.error()
            if isinstance(verdict, Diagnosis):
                verdict.shown_elsewhere = launch.first.local_rank > 0 and self._has_spokesman
            raise verdict
        return ending

    def _claim(self, stack: ExitStack) -> None:
        """If that fails, a launcher's other ranks are told, or they would wait for this one."""
        try:
            stack.enter_context(self._folder.claimed())
        except Diagnosis as refusal:
            if not self._launch and (place := own_place(self._job.config)).size > 1:
                board = Board(self._folder.path, f"{place.port}-{_next_attempt()}", 0)
                own = Sighting(0, socket.gethostname(), os.getpid())
                self._take_leave(board, [own], RunResult.refusal(refusal), place.size)
            raise

    def _attempts(self, launch: Launch) -> RunResult:
        allowed, made = self._job.config.watchdog.restarts, 0
        numbers = itertools.count()
        while True:
            ending, all_agree = self._attempt(launch, next(numbers))
            may_restart = ending.remedy or (ending.code in RESTARTABLE and made < allowed)
            if not may_restart or self._interrupts.received or not all_agree:
                return ending
            error = ending.error()
            assert isinstance(error, Diagnosis)
            if error.remedy:  # each asks less than the one before, so these need no bound
                self._job, text = self._job.with_remedy(error.remedy), error.restart_note
            else:
                made += 1
                text = f"{error}\nrestart {made} of {allowed}, from the last checkpoint"
            if launch.first.local_rank == 0:
                self._emit(Note(text, warning=True))

    def _attempt(self, launch: Launch, number: int) -> tuple[RunResult, bool]:
        """Also whether every other supervisor has come to a verdict."""
        attempt = _next_attempt() if launch.has_peers else str(number)
        first = launch.first
        board = Board(self._folder.path, f"{first.port}-{attempt}", first.rank) if launch.has_peers else None
        watch = Watch(self._job, launch, board, self._interrupts, self._emit)
        try:
            with self._interrupts.noted():
                ending = watch.run(attempt)
        except Interrupted as insisted:
            step, begun = max((rank.step for rank in watch.own), default=0), any(rank.begun for rank in watch.own)
            ending = RunResult("interrupted", step, begun, signal=insisted.signal)
        with self._interrupts.noted():
            others = [sighting for peer in board.peers.values() for sighting in peer.sightings] if board else []
            # Before the others hear of it: once one of them exits, its launcher may kill the rest.
            if ending.status != "done" and ending.code != "output-in-use":
                self._record(ending, any(rank.rank == 0 for rank in others))
            return ending, not board or self._take_leave(board, watch.own, ending, first.size)

    def _take_leave(self, board: Board, own: list[Sighting], ending: RunResult, size: int) -> bool:
        board.post(own, ending)
        deadline = time.monotonic() + SECONDS_TO_TAKE_LEAVE
        while True:
            time.sleep(0.1)
            board.look(0.1, SECONDS_TO_TAKE_LEAVE)
            ended = [peer for peer in board.peers.values() if peer.verdict or peer.has_left]
            agreed = len(own) + sum(len(peer.sightings) for peer in ended) == size
            if agreed or time.monotonic() > deadline:
                break
        board.close()
        if board.trouble:
            self._emit(Note(f"the ranks could not always report to each other through output: {board.trouble}", True))
        host = own[0].host if own else ""
        self._has_spokesman = any(rank.host == host and rank.rank < own[0].rank for p in ended for rank in p.sightings)
        return agreed

    def _record(self, ending: RunResult, leader_was_seen: bool) -> None:
        """Without a leader of this launch, the folder may be another run's."""

        def write() -> None:
            with ExitStack() as claim:
                if not self._leads and not leader_was_seen:
                    claim.enter_context(self._folder.claimed(patience=1))
                disk_is_full = ending.code == "cannot-write" and self._leads
                if not disk_is_full:
                    self._folder.record_failure(ending, self._emit)
                try:
                    if self._leads:
                        self._folder.clear_unfinished()
                finally:
                    if disk_is_full:
                        self._folder.record_failure(ending, self._emit)

        try:
            within(SECONDS_TO_WRITE_VERDICT, write)
        except TimeoutError:
            self._emit(Note(f"{self._folder.path} does not answer, so the verdict may not be there yet", True))
        except OSError as error:
            self._emit(Note(f"an unfinished save is left in {self._folder.path}: {describe(error)}", warning=True))
        except Diagnosis as also:
            self._emit(Note(f"the verdict is not written: {also.message}", warning=True))
