"""The device, and the choices that follow from it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from surefit.diagnoses import Diagnosis
from surefit.models.host import host_memory, peak_resident

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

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
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        return host_memory()

    @property
    def peak_memory(self) -> int:
        """Of this process so far."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return torch.mps.driver_allocated_memory() if self.device.type == "mps" else peak_resident()

    @property
    def is_emulated(self) -> bool:
        return (
            self.precision != "fp32"
            and self.device.type == "cpu"
            and not (self.precision == "bf16" and _has_bf16(self.device))
        )

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)


def device_kind(device: str) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(kind for kind, there in present.items() if there)
    if not present[device]:
        hint = "install a build of torch for that device, or set train.device to auto"
        raise Diagnosis("no-device", f"torch {torch.__version__} sees no {device} device", help=hint)
    return device


def choose_hardware(device: str = "auto", precision: str = "auto", stored_as: torch.dtype | None = None) -> Hardware:
    device = device_kind(device)
    chosen = torch.device(device, torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    if precision == "auto":
        # A model that was not made in fp16 may overflow in it.
        fallback = "fp16" if device == "cuda" and stored_as == torch.float16 else "fp32"
        precision = "bf16" if _has_bf16(chosen) else fallback
    return Hardware(chosen, precision)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
