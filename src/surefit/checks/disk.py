"""Checks that all ranks share the `output` folder, and that its volume has room for what they will write."""

import shutil
import uuid
from pathlib import Path

from surefit.checkpoint.atomic import write_text
from surefit.core.diagnoses import Diagnosis, size
from surefit.core.world import World


def require_shared(folder: Path, world: World) -> None:
    if world.size == 1:
        return
    marker = folder / f".seen-{uuid.uuid4().hex}"
    if world.is_main:
        write_text(marker, "")
    name = world.gather("the marker file's name", marker.name)[0]
    seen = world.gather("which ranks see the output", marker.with_name(name).exists())
    if world.is_main:
        marker.unlink()
    if not all(seen):
        rank = seen.index(False)
        message = f"rank {rank} on {world.members[rank].host} does not see rank 0's {folder}"
        hint = "put output on a file system that all machines share: each rank saves its own part there"
        raise Diagnosis("bad-launch", message, help=hint, rank=rank)


def check_disk_space(folder: Path, needed: int, purpose: str, world: World) -> list[Diagnosis]:
    """Use rank 0's view of the volume. Some mounted buckets report no size at all, and those pass."""
    total, _, free = world.gather("the room on the disk", shutil.disk_usage(folder) if world.is_main else (0, 0, 0))[0]
    if not total or needed <= free:
        return []
    saw = f"that needs {size(needed)} ({needed:,} bytes), and {size(free)} is free"
    hint = "free some space, lower train.keep_checkpoints, or move output to a larger volume"
    return [Diagnosis("no-disk-room", f"{folder} has no room for {purpose}", saw=saw, help=hint)]


def folder_size_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
