"""Chooses the files of a folder that hold one split of a dataset."""

import re
from pathlib import Path

from surefit.config import Source
from surefit.core.diagnoses import Diagnosis
from surefit.data.readers.files import READERS
from surefit.data.readers.rows import kind_of
from surefit.data.run_files import is_run_file

SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}
METADATA_FILES = {"readme", "license", "dataset_info", "dataset_infos"}
# Files of these kinds may hold rows or documents, but cannot be read.
UNREADABLE_DATA = {".zst", ".zip", ".tar", ".7z", ".xls", ".ods", ".pkl", ".xml", ".md", ".html", ".pdf", ".docx"}
NAME_FILES_HINT = "name the files that you mean, by a list or a glob"
SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*|[-_. ]*\d+")


def files_in(source: Source, held_out: bool, is_format_1: bool) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and the files that are skipped because their type is unknown."""
    folder = Path(source.path)
    if source.files:
        return _named(source), []
    if source.subset and (folder / source.subset).is_dir():
        folder /= source.subset
    inside = [
        file for file in sorted(folder.rglob("*")) if file.is_file() and not _is_not_data(file.relative_to(folder))
    ]
    inside = [file for file in inside if not is_run_file(file)]
    readable, others = ([file for file in inside if (kind_of(file) in READERS) == known] for known in (True, False))
    if readable and not is_format_1 and (unread := [file for file in others if kind_of(file) in UNREADABLE_DATA]):
        message = f"{len(unread)} of the files in {folder} may hold rows, but are of a kind that cannot be read"
        hint = f"save them as one of {' '.join(READERS)}; or {NAME_FILES_HINT}"
        raise Diagnosis("ambiguous-data", message, at=str(unread[0]), help=hint)
    files = _of_split(source, held_out, folder, readable, is_format_1)
    _refuse_copies(folder, files)
    return files, others


def choose_split(source: Source, held_out: bool, splits: list[str]) -> str:
    wanted = [source.split] if source.split else ["validation", "test"] if held_out else ["train"]
    for name in wanted:
        if name in splits:
            return name
    message, saw = f"{source.path} has no {' or '.join(wanted)} split", f"splits: {', '.join(splits) or 'none'}"
    raise Diagnosis("data-not-found", message, saw=saw, help=f"choose one, as {{path: {source.path}, split: NAME}}")


def _named(source: Source) -> list[Path]:
    folder, files = Path(source.path), list[Path]()
    for name in source.files or []:
        is_one = (folder / name).is_file() or Path(name).is_absolute()
        found = [file for file in ([folder / name] if is_one else sorted(folder.glob(name))) if file.is_file()]
        found = [file for file in found if is_one or not is_run_file(file)]
        if not found:
            raise Diagnosis("data-not-found", f"{folder} has no file {name}")
        files += found
    return list(dict.fromkeys(files))


def _is_not_data(file: Path) -> bool:
    return any(part.startswith((".", "~$")) for part in file.parts) or file.stem.lower() in METADATA_FILES


def _split_word(name: str) -> str | None:
    words = set(re.split(r"[^a-z]+", name.lower()))
    return next((split for split, spellings in SPLIT_WORDS.items() if words & spellings), None)


def _split_of_file(file: Path) -> tuple[str, str]:
    """Return the folder and the full name of a file's split: `en` and `train_sft` for en/train_sft-00001.parquet."""
    parts = [*file.parts[:-1], file.name[: file.name.lower().rindex(kind_of(file))]]
    at = next((at for at, part in enumerate(parts) if _split_word(part)), len(parts) - 1)
    return SHARD_NUMBER.sub("", "/".join(parts[:at])), SHARD_NUMBER.sub("", parts[at])


def _of_split(source: Source, held_out: bool, folder: Path, readable: list[Path], is_format_1: bool) -> list[Path]:
    by_word: dict[str | None, list[Path]] = {}
    for file in readable:
        by_word.setdefault(_split_word(str(file.relative_to(folder))), []).append(file)
    split_of = {file: _split_of_file(file.relative_to(folder)) for file in readable}
    words = [word for word in by_word if word]
    files = [] if is_format_1 else [file for file in readable if split_of[file][1] == source.split]
    if not files:
        if words and None in by_word:
            message = f"some files in {folder} are named for a split and some are not"
            saw = f"{by_word[words[0]][0].name} and {by_word[None][0].name}"
            raise Diagnosis("ambiguous-data", message, saw=saw, help=NAME_FILES_HINT)
        if not words and source.split in (None, "train"):
            return readable
        files = by_word[choose_split(source, held_out, list(dict.fromkeys(words + [n for _, n in split_of.values()])))]
    if len(splits := sorted({split_of[file] for file in files})) > 1 and not is_format_1:
        key, name = ("split", splits[0][1]) if len({at for at, _ in splits}) == 1 else ("subset", splits[0][0])
        message = f"{len(splits)} sets of files in {folder} could be the rows that are meant"
        saw = ", ".join("/".join(filter(None, split)) for split in splits)
        hint = f"choose one, as {{path: {source.path}, {key}: {name or 'NAME'}}}; or {NAME_FILES_HINT}"
        raise Diagnosis("ambiguous-data", message, saw=saw, help=hint)
    return files


def _refuse_copies(folder: Path, files: list[Path]) -> None:
    stems: dict[Path, Path] = {}
    for file in files:
        stem = file.parent / file.name.lower().partition(kind_of(file))[0]
        if stems.setdefault(stem, file) != file:
            message = f"{folder} seems to hold the same rows twice"
            raise Diagnosis("ambiguous-data", message, saw=f"{stems[stem].name} and {file.name}", help=NAME_FILES_HINT)
