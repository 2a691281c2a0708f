"""From what is seen of every rank to the one cause."""

import signal
from dataclasses import replace
from itertools import pairwise

from surefit.core.diagnoses import Diagnosis
from surefit.launcher.rank_status import Sighting
from surefit.training.result import RunResult

FRAMES_SHOWN = 12
# These befall one rank. The other diagnoses would come to any rank that got as far.
LOCAL_CODES = ("out-of-memory", "cannot-write", "internal")
RESTARTABLE = ("rank-lost", "stalled", "link-lost")
RESUME = "the same command resumes from the last checkpoint"


def is_in_trouble(sighting: Sighting) -> bool:
    if sighting.ending:
        return sighting.ending.status != "done"
    return sighting.condition in ("exited", "gone", "unreachable")


def failure(ranks: list[Sighting], size: int, interrupt: int) -> RunResult:
    """A lost rank comes first and a broken connection last, since the one causes the other."""
    lost = [rank for rank in ranks if is_in_trouble(rank) and not rank.ending]
    if interrupt and lost and all(rank.exit_code == -signal.SIGTERM for rank in lost):  # it came before their handlers
        return RunResult("interrupted", signal=interrupt)
    if starved := next((rank for rank in lost if rank.killed_for_memory and rank.oom_remedy), None):
        return replace(_stopped(_host_out_of_memory(starved), ranks), remedy=starved.oom_remedy["remedy"])
    if lost:
        return _stopped(_loss(lost[0]), ranks)
    reports = [(rank, rank.ending) for rank in ranks if rank.ending and is_in_trouble(rank)]
    rank, ending = min(reports, key=lambda report: (report[1].code == "link-lost", not report[1].diagnosis))
    ending = replace(ending, begun=any(rank.begun for rank in ranks) or ending.begun)
    if not ending.diagnosis or ending.diagnosis["rank"] is not None or size == 1:
        return ending
    if ending.code == "link-lost":
        return _stopped(Diagnosis(**ending.diagnosis), ranks)
    if ending.code in LOCAL_CODES or rank.rank > 0:
        at = ", ".join(filter(None, [ending.diagnosis["at"], f"rank {rank.rank} on {rank.host}"]))
        return replace(ending, diagnosis=ending.diagnosis | {"rank": rank.rank, "at": at})
    return ending


def stall(ranks: list[Sighting], size: int, seconds: float, address: str) -> RunResult:
    """No rank has got anywhere for this long."""
    frozen = [rank for rank in ranks if rank.condition == "frozen"]
    busy = frozen or [rank for rank in ranks if not rank.waiting_for]
    absent = sorted(set(range(size)) - {rank.rank for rank in ranks})
    if busy:
        return _stopped(_stuck(busy, size, seconds), ranks)
    if any(rank.waiting_for.startswith("the rendezvous") for rank in ranks):
        message = f"{_named(absent)} of {size} did not come to" if absent else "the ranks could not connect through"
        hint = "start every rank, with one address and one output; let a firewall pass every port between the machines"
        missed = Diagnosis("no-rendezvous", f"{message} the rendezvous at {address} in {seconds:.0f} s", help=hint)
        missed.rank = absent[0] if absent else None
        return replace(_stopped(missed, ranks), status="refused")
    level = len({rank.collectives for rank in ranks}) == 1
    if level and len({rank.waiting_for for rank in ranks}) > 1:
        hint = "every machine needs the same config, data and version of surefit; if they have, please report this"
        message = f"the ranks have waited {seconds:.0f} s in different collectives, at {ranks[0].place}"
        return _stopped(Diagnosis("ranks-disagree", message, help=hint), ranks)
    hint = (
        "between machines, look at the network, and at NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME\n"
        f"between GPUs, try NCCL_P2P_DISABLE=1, then NCCL_IB_DISABLE=1\n{RESUME}"
    )
    message = f"every rank waits in a collective, and nothing has arrived for {seconds:.0f} s, at {ranks[0].place}"
    return _stopped(Diagnosis("link-lost", message, help=hint), ranks)


def _stuck(busy: list[Sighting], size: int, seconds: float) -> Diagnosis:
    first = min(busy, key=lambda rank: rank.collectives)
    everyone = len(busy) == size > 1 and len({(rank.phase, *rank.stack[-1:]) for rank in busy}) == 1
    who = "every rank" if everyone else f"rank {first.rank}"
    if first.condition == "frozen":
        message = f"{who} has been stopped by a signal or a debugger for {seconds:.0f} s, in {first.place}"
        hint = RESUME
    else:
        message = f"{who} has made no progress for {seconds:.0f} s, in {first.place}"
        hint = f"if that call is only slow, raise watchdog.stall_seconds; {RESUME}"
    at = first.stack[-1] if first.stack else ""
    if first.answers and first.condition != "frozen":
        at = next((inner for outer, inner in pairwise(first.stack) if outer.endswith(" in _returned")), at)
        hint = f"a reward function has not returned: give each subprocess or request in it a timeout\n{hint}"
    importing = [frame for frame in first.stack if frame.endswith(" in <module>") and "surefit/" not in frame]
    if importing:
        hint = f"it hangs in importing {importing[-1].partition(':')[0]}; mend or uninstall that package"
    return Diagnosis("stalled", message, at=at, help=hint, rank=None if everyone else first.rank)


def _loss(rank: Sighting) -> Diagnosis:
    code, hint = rank.exit_code or 0, f"{RESUME}; watchdog.restarts does that unasked"
    if rank.condition == "unreachable":
        fate = "has stopped reporting"
        hint = f"its machine, its link or its file system is down, or its process is frozen; {RESUME}"
    elif rank.condition == "gone":
        fate = "is gone, with the process that its launcher started"
    elif code < 0:
        fate = f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
    else:
        fate = f"exited with status {code} and no word"
    if rank.killed_for_memory:
        hint = f"the kernel did that, since the host ran out of memory; `surefit plan` lists layouts that fit\n{hint}"
    elif code == -signal.SIGKILL:
        hint = f"if nobody sent that, the kernel did, for want of memory: see dmesg\n{hint}"
    message = f"rank {rank.rank} {fate}, in {rank.place}; its memory last read {rank.memory / 1e9:.2f} GB"
    return Diagnosis("rank-lost", message, at=f"{rank.host}, pid {rank.pid}", help=hint, rank=rank.rank)


def _host_out_of_memory(rank: Sighting) -> Diagnosis:
    message = f"the host ran out of memory, and the kernel killed rank {rank.rank}, in {rank.place}"
    hint = "lower data.max_length, or take a layout from `surefit plan`; see also what else runs on that machine"
    saw = f"its memory last read {rank.memory / 1e9:.2f} GB"
    return Diagnosis("out-of-memory", message, at=rank.oom_remedy["at"], saw=saw, help=hint, rank=rank.rank)


def _stopped(diagnosis: Diagnosis, ranks: list[Sighting]) -> RunResult:
    diagnosis.saw = "\n".join(filter(None, [diagnosis.saw, *_whereabouts(ranks)]))
    step, begun = max(rank.step for rank in ranks), any(rank.begun for rank in ranks)
    return RunResult("stopped", step, begun, diagnosis.fields())


def _whereabouts(ranks: list[Sighting]) -> list[str]:
    """Ranks that stand at the same place are listed once."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        if rank.ending:
            doing = f"ended with {rank.ending.code or rank.ending.status} in"
        elif rank.condition not in ("running", "silent"):
            doing = f"{rank.condition}, last seen in"
        else:
            doing = f"waiting for {rank.waiting_for} in" if rank.waiting_for else "in"
        stack = rank.ending.stack if rank.ending else rank.stack
        alike.setdefault((f"on {rank.host}: {doing} {rank.place}", *stack[-FRAMES_SHOWN:]), []).append(rank.rank)
    return ["\n  ".join([f"{_named(numbers)} {head}", *stack]) for (head, *stack), numbers in alike.items()]


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
