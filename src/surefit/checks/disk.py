"""That the volume of `output` has room for what a run will write."""

import shutil
from pathlib import Path

from surefit.diagnoses import Diagnosis, size
from surefit.ranks.world import World


def lack_of_room(folder: Path, needed: int, purpose: str, world: World) -> list[Diagnosis]:
    """As rank 0 sees the volume. Some mounted buckets report no size at all."""
    total, _, free = world.gather("the room on the disk", shutil.disk_usage(folder) if world.leads else (0, 0, 0))[0]
    if not total or needed <= free:
        return []
    saw = f"that takes {size(needed)} ({needed:,} bytes), and {size(free)} is free"
    hint = "make room, lower train.keep_checkpoints, or move output to a larger volume"
    return [Diagnosis("no-disk-room", f"{folder} has no room for {purpose}", saw=saw, help=hint)]


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
