"""The host's memory: how much a process may take, how much it has taken, and giving it back."""

import ctypes
import re
import resource
import sys
from pathlib import Path

import psutil


def host_memory(root: Path = Path("/")) -> int:
    """The machine's, or the lowest limit of the control groups that this process is in, as in a container or a job."""
    membership, limits = root / "proc/self/cgroup", [psutil.virtual_memory().total]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))  # a container may see its own group as the top
            files = (root / "sys/fs/cgroup" / mount / folder / name for folder in (own, *own.parents))
            texts = (file.read_text().strip() for file in files if file.is_file())
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def peak_resident() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # There, getrusage would count the parent's peak too.
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def return_free_memory() -> None:
    """glibc keeps what has been freed, and does not make large tensors from it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
