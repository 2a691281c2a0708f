"""Finds the safetensors files that `transformers` or `peft` would load from a folder, and digests their tensors."""

import json
from functools import lru_cache
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.liveness import liveness

SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
BYTES_READ_AT_ONCE = 1 << 22


def weight_files(folder: Path) -> list[Path]:
    """Return the files that would be loaded, which an index may name though they are missing."""
    if (folder / "adapter_config.json").is_file():
        return [folder / ADAPTER] * (folder / ADAPTER).is_file()
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [folder / SINGLE] * (folder / SINGLE).is_file()
    try:
        return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(folder / INDEX, error) from error


def require_weights(folder: Path) -> list[Path]:
    if not (files := weight_files(folder)):
        hint = "pickled weights such as pytorch_model.bin are never read: load the model and save it as safetensors"
        raise Diagnosis("bad-weights", f"{folder} holds no safetensors weights", help=hint)
    return files


def tensor_shapes(files: list[Path]) -> dict[str, tuple[int, ...]]:
    """Read only the headers. A file that is missing or cut short is refused."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in files:
        try:
            with safe_open(path, "np") as file:
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        except (OSError, SafetensorError) as error:
            raise _unreadable(path, error) from error
    return shapes


def tensors_digest(folder: Path) -> str:
    """Digest every byte of every tensor. The files' metadata, and how they divide the tensors, do not count."""
    digests: dict[str, str] = {}
    for path in require_weights(folder):
        try:
            stat = path.stat()
            digests |= _digests(path.resolve(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        except OSError as error:
            raise _unreadable(path, error) from error
    return xxhash.xxh3_128_hexdigest(json.dumps(digests, sort_keys=True).encode())


@lru_cache(maxsize=1024)
def _digests(path: Path, version: tuple[int, ...]) -> dict[str, str]:
    """Digest each tensor. `version` is only part of the cache key, so that a changed file is read again."""
    digests, names = {}, tensor_shapes([path])
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name, shape in names.items():
            start, stop = header[name]["data_offsets"]
            digest = xxhash.xxh3_128(f"{header[name]['dtype']} {shape}".encode())
            file.seek(data_start + start)
            for at in range(start, stop, BYTES_READ_AT_ONCE):
                digest.update(file.read(min(BYTES_READ_AT_ONCE, stop - at)))
                liveness.tick()
            digests[name] = digest.hexdigest()
    return digests


def _unreadable(path: Path, error: Exception) -> Diagnosis:
    hint = "download or export the model again"
    return Diagnosis("bad-weights", f"{path} is missing or damaged", saw=describe(error), help=hint)
