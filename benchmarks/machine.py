"""The machine, libraries and code that a figure comes from. torch is imported only in a process of its own."""

import hashlib
import json
import os
import platform
import re
import sys
import time
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks.processes import measured

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = ("torch", "transformers", "peft", "triton", "bitsandbytes", "trl")
SIDES = {"cpu": (1024, 2048), "cuda": (8192,)}
SECONDS_A_SIDE = 0.5


def prepare_environment(device: str, scratch: Path) -> None:
    """Make every child process run this clone's code, on one device, whether surefit is installed or not."""
    paths = [str(ROOT), str(ROOT / "src")]
    if not versions_of(["surefit"]):  # a run reads its own version and requirements
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        lines = ["Metadata-Version: 2.1", "Name: surefit", f"Version: {project['version']}"]
        lines += [f"Requires-Dist: {each}" for each in project["dependencies"]]
        (record := scratch / "site" / f"surefit-{project['version']}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text("\n".join(lines) + "\n")
        paths.append(str(record.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    os.environ |= {"SUREFIT_CACHE": str(scratch / "cache"), "UNSLOTH_DISABLE_STATISTICS": "1"}
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(scratch / "unsloth_compiled_cache")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi numbers them
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if device == "cpu" else first_gpu


def describe_machine(device: str, scratch: Path) -> dict[str, Any]:
    found = _ask(scratch, "device", device)
    if found["device"] == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return found | {"libraries": versions_of(LIBRARIES), "code": _digest_of_code()}


def matmul_limit(device: str, precision: str, scratch: Path) -> float:
    """Return the most operations a second that a large product of matrices reaches now."""
    return _ask(scratch, "limit", device, precision)


def versions_of(names: Any) -> dict[str, str]:
    """Return the versions of those that are installed."""
    found = {}
    for name in names:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _ask(scratch: Path, *arguments: str) -> Any:
    printed = measured([sys.executable, "-m", "benchmarks.machine", *arguments], scratch).printed
    return json.loads(printed.splitlines()[-1])


def _digest_of_code() -> str:
    files = sorted([*(ROOT / "src").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _device(asked: str) -> dict[str, Any]:
    import torch

    if asked != "cpu" and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        precision = "bf16" if gpu.major >= 8 else "fp16"
        return {"device": "cuda", "hardware": gpu.name, "gpu_bytes": gpu.total_memory, "precision": precision}
    if asked == "cuda":
        raise RuntimeError(f"torch {torch.__version__} sees no GPU; --device cpu runs without one")
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    parts = named[1] if named else platform.machine(), torch.backends.cpu.get_cpu_capability()
    return {"device": "cpu", "hardware": f"{', '.join(parts)}, {torch.get_num_threads()} threads", "precision": "fp32"}


def _limit(device: str, precision: str) -> float:
    """On some processors surefit's product is faster than torch's own, so the limit is the better of the two."""
    import torch

    from surefit.kernels.matmul import product

    dtype, best = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision], 0.0
    for side in SIDES[device]:
        left, right = torch.randn(2, side, side, device=device).to(dtype)
        for multiply in (torch.matmul, product):
            multiply(left, right.T)[0, 0].item()
            end = time.perf_counter() + SECONDS_A_SIDE
            while (began := time.perf_counter()) < end:
                multiply(left, right.T)[0, 0].item()
                best = max(best, 2 * side**3 / (time.perf_counter() - began))
    return best


if __name__ == "__main__":
    print(json.dumps({"device": _device, "limit": _limit}[sys.argv[1]](*sys.argv[2:])))
