"""Finds the root cause of a failure or a stall from the statuses of all ranks."""

import signal
from dataclasses import replace
from itertools import pairwise

from surefit.core.diagnoses import Diagnosis
from surefit.core.world import SAME_SETUP_HELP
from surefit.launcher.rank_status import RankStatus
from surefit.training.result import RunResult

FRAMES_SHOWN = 12
# These can happen to one rank alone. Any rank that got as far would meet the other diagnoses.
SINGLE_RANK_CODES = ("out-of-memory", "cannot-write", "internal")
RESUME_HELP = "run the same command to resume from the last checkpoint"


def diagnose_failure(ranks: list[RankStatus], size: int, interrupt: int) -> RunResult:
    """Blame a lost rank first and a broken connection last, since the one causes the other."""
    lost = [rank for rank in ranks if rank.has_failed and not rank.result]
    if interrupt and lost and all(rank.exit_code == -signal.SIGTERM for rank in lost):  # They had no handlers yet.
        return RunResult("interrupted", signal=interrupt)
    if killed := next((rank for rank in lost if rank.oom_killed and rank.oom_remedy), None):
        return replace(_stopped(_host_out_of_memory(killed), ranks), remedy=killed.oom_remedy["remedy"])
    if lost:
        return _stopped(_rank_lost(lost[0]), ranks)
    reports = [(rank, rank.result) for rank in ranks if rank.result and rank.has_failed]
    rank, result = min(reports, key=lambda report: (report[0].lost_link, not report[1].diagnosis))
    result = replace(result, begun=any(rank.begun for rank in ranks) or result.begun)
    if not result.diagnosis or result.diagnosis["rank"] is not None or size == 1:
        return result
    if rank.lost_link:
        return _stopped(Diagnosis(**result.diagnosis), ranks)
    if result.code in SINGLE_RANK_CODES or rank.rank > 0:
        at = ", ".join(filter(None, [result.diagnosis["at"], f"rank {rank.rank} on {rank.host}"]))
        return replace(result, diagnosis=result.diagnosis | {"rank": rank.rank, "at": at})
    return result


def diagnose_stall(ranks: list[RankStatus], size: int, seconds: float, address: str) -> RunResult:
    """Explain why no rank has made progress for this many seconds."""
    frozen = [rank for rank in ranks if rank.condition == "frozen"]
    if stuck := frozen or [rank for rank in ranks if not rank.waiting_for]:
        return _stopped(_rank_stalled(stuck, size, seconds), ranks)
    if any(rank.waiting_for.startswith("the rendezvous") for rank in ranks):
        absent = sorted(set(range(size)) - {rank.rank for rank in ranks})
        what = f"{_name_ranks(absent)} of {size} did not come to" if absent else "the ranks could not connect through"
        message = f"{what} the rendezvous at {address} in {seconds:.0f} s"
        hint = "start every rank with the same address and output, and open all ports between the machines"
        diagnosis = Diagnosis("no-rendezvous", message, help=hint, rank=min(absent, default=None))
        return replace(_stopped(diagnosis, ranks), status="refused")
    if len({rank.collectives for rank in ranks}) == 1 and len({rank.waiting_for for rank in ranks}) > 1:
        message = f"the ranks have waited {seconds:.0f} s in different collectives, in {ranks[0].location}"
        return _stopped(Diagnosis("ranks-disagree", message, help=SAME_SETUP_HELP), ranks)
    hint = (
        "between machines, check the network, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME\n"
        f"between GPUs, try NCCL_P2P_DISABLE=1, then NCCL_IB_DISABLE=1\n{RESUME_HELP}"
    )
    message = f"every rank waits in a collective, and no data has arrived for {seconds:.0f} s, in {ranks[0].location}"
    return _stopped(Diagnosis("link-lost", message, help=hint), ranks)


def _rank_stalled(stuck: list[RankStatus], size: int, seconds: float) -> Diagnosis:
    first = min(stuck, key=lambda rank: rank.collectives)
    everyone = len(stuck) == size > 1 and len({(rank.phase, *rank.stack[-1:]) for rank in stuck}) == 1
    at, what = first.stack[-1] if first.stack else "", "has made no progress"
    hint = f"if that call is just slow, raise watchdog.stall_seconds; {RESUME_HELP}"
    if first.condition == "frozen":
        what, hint = "has been stopped by a signal or a debugger", RESUME_HELP
    elif first.answers:  # The reward function is the last thing that surefit's objective has called.
        at = [at, *(inner for outer, inner in pairwise(first.stack) if "surefit/objectives/" in outer)][-1]
        hint = f"a reward function has not returned: give each subprocess or request in it a timeout\n{hint}"
    if importing := [frame for frame in first.stack if frame.endswith(" in <module>") and "surefit/" not in frame]:
        hint = f"it hangs while importing {importing[-1].partition(':')[0]}; fix or uninstall that package"
    message = f"{'every rank' if everyone else f'rank {first.rank}'} {what} for {seconds:.0f} s, in {first.location}"
    return Diagnosis("stalled", message, at=at, help=hint, rank=None if everyone else first.rank)


def _rank_lost(rank: RankStatus) -> Diagnosis:
    code, hint = rank.exit_code or 0, f"{RESUME_HELP}, or set watchdog.restarts to do that automatically"
    if rank.condition == "unreachable":
        what = "has stopped reporting"
        hint = f"its machine, its network or its file system is down, or its process is frozen; {RESUME_HELP}"
    elif rank.condition == "gone":
        what = "has died along with the process that its launcher started"
    elif code < 0:
        what = f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
    else:
        what = f"exited with status {code} and reported no reason"
    if rank.oom_killed:
        hint = f"the kernel killed it because the host ran out of memory; `surefit plan` lists layouts that fit\n{hint}"
    elif code == -signal.SIGKILL:
        hint = f"if nobody sent that signal, the kernel did because the host ran out of memory: see dmesg\n{hint}"
    message = f"rank {rank.rank} {what}, in {rank.location}; it was last using {rank.memory / 1e9:.2f} GB of memory"
    return Diagnosis("rank-lost", message, at=f"{rank.host}, pid {rank.pid}", help=hint, rank=rank.rank)


def _host_out_of_memory(rank: RankStatus) -> Diagnosis:
    message = f"the host ran out of memory, and the kernel killed rank {rank.rank}, in {rank.location}"
    hint = "lower data.max_length, or use a layout from `surefit plan`; also check what else runs on that machine"
    saw = f"it was last using {rank.memory / 1e9:.2f} GB of memory"
    return Diagnosis("out-of-memory", message, at=rank.oom_remedy["at"], saw=saw, help=hint, rank=rank.rank)


def _stopped(diagnosis: Diagnosis, ranks: list[RankStatus]) -> RunResult:
    """Add each rank's location and stack to the evidence. Ranks that are at the same place share one entry."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        if rank.result:
            doing = f"ended with {rank.result.code or rank.result.status} in"
        elif rank.condition not in ("running", "silent"):
            doing = f"{rank.condition}, last seen in"
        else:
            doing = f"waiting for {rank.waiting_for} in" if rank.waiting_for else "in"
        stack = (rank.result or rank).stack[-FRAMES_SHOWN:]
        groups.setdefault((f"on {rank.host}: {doing} {rank.location}", *stack), []).append(rank.rank)
    entries = ["\n  ".join([f"{_name_ranks(numbers)} {head}", *frames]) for (head, *frames), numbers in groups.items()]
    diagnosis.saw = "\n".join(filter(None, [diagnosis.saw, *entries]))
    return RunResult("stopped", max(rank.step for rank in ranks), any(rank.begun for rank in ranks), diagnosis.fields())


def _name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
