"""With this folder on PYTHONPATH, FAULTS makes a rank do something as it enters a phase.

It holds JSON: a list of [rank, phase, steps complete, action]. Each fires once, which a file in FAULTS_FIRED records.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

SLOW_SECONDS = 5


def stuck():
    threading.Event().wait()


def spinning():
    while True:
        pass


def holding_the_interpreter():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_for_memory():
    """As the kernel does it: the count of its kills goes up, and the process is gone."""
    with Path(os.environ["FAULTS_FIRED"], "oom-kills").open("a") as file:
        file.write("x")
    killed()


def count_our_oom_kills():
    from surefit.models import host

    file = Path(os.environ["FAULTS_FIRED"], "oom-kills")
    host.oom_kills = lambda: file.stat().st_size if file.exists() else 0


def killed_in_writing():
    from surefit.checkpoints import store

    def write_half(path, pieces):
        path.write_bytes(b"half")
        killed()

    store.write_pieces = write_half


def full_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (10**4, 10**4))


def stray_collective():
    import torch

    torch.distributed.all_reduce(torch.ones(3), group=torch.distributed.group.WORLD)


def stopping_alone():
    from surefit.training.progress import Progress

    Progress.out_of_patience = lambda *_: True


def drifting():
    """As if this rank had updated from its own gradients."""
    from surefit.engines.ddp import Ddp

    step = Ddp._step
    Ddp._step = lambda self, scale: self._held["model.norm.weight"].data.mul_(1.001) is None or step(self, scale)


def terminated():
    os.kill(os.getpid(), signal.SIGTERM)


def out_of_memory():
    import torch

    torch.empty(1 << 50)


def poisoned():
    import torch

    def poison(module, _, output):
        return output * torch.nan if type(module).__name__ == "LlamaMLP" else None

    torch.nn.modules.module.register_module_forward_hook(poison)


def poisoned_gradient():
    import torch

    def poison(module, _, output):
        if type(module).__name__ == "LlamaMLP" and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    torch.nn.modules.module.register_module_forward_hook(poison)


def frozen_in_transport():
    from surefit.ranks import meeting

    meeting._test_transport = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


def answering_briefly():
    """Every token ends this rank's answer."""
    from surefit.training import run

    answer = run.answer
    run.answer = lambda *given, **options: answer(*given[:4], list(range(420)), *given[5:], **options)


def hanging_import():
    import torch_xla  # noqa: F401


def compiling():
    work = f"import time\nend = time.monotonic() + {SLOW_SECONDS}\nwhile time.monotonic() < end: pass"
    subprocess.run([sys.executable, "-S", "-c", work], check=True, timeout=60)


def waiting_for_a_child():
    subprocess.run(["sleep", "100"], check=True, timeout=120)


def downloading():
    with Path(os.environ["FAULTS_FIRED"], "download").open("wb", buffering=0) as file:
        for _ in range(SLOW_SECONDS * 10):
            file.write(bytes(1 << 14))
            time.sleep(0.1)


def slow_rows():
    from surefit.data.tokenizing import Tokenizing

    tokenize = Tokenizing.examples
    Tokenizing.examples = lambda *arguments: time.sleep(SLOW_SECONDS / 72) or tokenize(*arguments)


def wrong_engine():
    """Sums gradients where it should average them, which Adam's updates all but hide."""
    from surefit.engines.fsdp import Fsdp

    Fsdp._backward = lambda self, loss, scale: (loss * scale * 2).backward()


def install(faults):
    from surefit.events.pulse import pulse

    enter = pulse.enter

    def enter_and_fire(phase):
        enter(phase)
        for number, (*place, action) in enumerate(faults):
            fired = Path(os.environ["FAULTS_FIRED"], str(number))
            if place == [int(os.environ["RANK"]), phase, pulse.step] and not fired.exists():
                fired.touch()
                globals()[action]()

    pulse.enter = enter_and_fire


if "surefit.supervisor.rank" in sys.orig_argv:
    install(json.loads(os.environ.get("FAULTS", "[]")))
elif "killed_for_memory" in os.environ.get("FAULTS", ""):
    count_our_oom_kills()
