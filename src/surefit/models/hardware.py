"""Chooses the device and the precision, and reports the device's memory."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from surefit.core.diagnoses import Diagnosis
from surefit.models.host_memory import host_memory, peak_resident

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Our CUDA context and NCCL's buffers stay below this. The plan counts them, and their exact size must not sway it.
MAX_RUNTIME_BYTES = 3 << 30


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    may_switch_to_fp32: bool = False  # `auto` chose fp16, so an overflow restarts the run in fp32.

    def __post_init__(self) -> None:
        if self.device.type == "cuda":
            # On an H100 torch prefers cuDNN's attention, which plans anew for every shape. The switch is for the whole
            # process, since a layer that is recomputed in the backward pass must take the kernel that it took before.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def memory(self) -> int:
        """This is the memory that a run can count on, in bytes. On a GPU it excludes what other processes hold."""
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            taken = total - free - torch.cuda.memory_reserved(self.device)
            return total - taken if taken > MAX_RUNTIME_BYTES else total
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        return host_memory()

    @property
    def peak_memory(self) -> int:
        """This is the most that this process has used so far, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return torch.mps.driver_allocated_memory() if self.device.type == "mps" else peak_resident()

    @property
    def is_emulated(self) -> bool:
        if self.precision == "bf16" and self.device.type in ("cpu", "cuda"):
            return not _has_bf16(self.device)
        return self.precision == "fp16" and self.device.type == "cpu"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def with_fp32_remedy(self, diagnosis: Diagnosis) -> Diagnosis:
        """Mark an error that fp16 may have caused so that the run retries in fp32, unless the user asked for fp16."""
        if self.may_switch_to_fp32:
            diagnosis.remedy = {"precision": "fp32"}
        return diagnosis


def device_kind(device: str) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto" and not present["cuda"] and (gpus := torch.cuda.device_count()):  # the driver counts them
        message = f"this machine has {gpus} GPUs, and torch {torch.__version__} cannot use them"
        hint = "update the driver, or install torch for an older CUDA; to use the CPU, set CUDA_VISIBLE_DEVICES=''"
        raise Diagnosis("no-device", message, saw=f"torch was built for CUDA {torch.version.cuda}", help=hint)
    if device == "auto":
        device = next(kind for kind, is_present in present.items() if is_present)
    if not present[device]:
        hint = "install a build of torch for that device, or set train.device to auto"
        raise Diagnosis("no-device", f"torch {torch.__version__} sees no {device} device", help=hint)
    return device


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    device = device_kind(device)
    chosen = torch.device(device, torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    if precision != "auto":
        return Hardware(chosen, precision)
    if _has_bf16(chosen):
        return Hardware(chosen, "bf16")
    return Hardware(chosen, "fp16", may_switch_to_fp32=True) if _has_fp16(chosen) else Hardware(chosen, "fp32")


def _has_fp16(device: torch.device) -> bool:
    """Tensor cores came with Volta. Of the cards before it, only the P100 is faster in fp16."""
    return device.type == "cuda" and ((kind := torch.cuda.get_device_capability(device)) >= (7, 0) or kind == (6, 0))


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
