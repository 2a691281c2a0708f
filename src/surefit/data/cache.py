"""Tokenized examples on disk, keyed by everything that shaped them, and read one at a time."""

import hashlib
import json
import os
import tempfile
import weakref
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.events import Emit, Working
from surefit.data.cache_limit import trim
from surefit.data.examples import Example
from surefit.data.places import Place
from surefit.data.row_counts import Tally
from surefit.data.token_layout import TokenLayout
from surefit.data.tokenization.encoder import Encoder

# A line of the index for each example. In the tokens file, its labels follow its ids, and any extras follow them.
INDEX = np.dtype(
    [
        *[("start", "<i8"), ("ids", "<i4"), ("labels", "<i4"), ("extras", "<i4")],  # all in words of four bytes
        *[("file", "<i4"), ("number", "<i8")],  # its place: a file's position in the list, and a line
        ("row", "<i8"),  # which of the source's rows it was made of; several may share a line
        *[("tokens", "<i4"), ("length", "<i4"), ("hash", "<u8")],
    ]
)


class TokenTable:
    def __init__(self, folder: Path, layout: TokenLayout) -> None:
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self.tally = Tally(**about["tally"])
        self.digest: str = about["digest"]
        self._files: list[list[str]] = about["files"]
        self._index = np.memmap(folder / "index.bin", INDEX, "r", shape=(self.tally.examples,))
        # Not mapped: the pages around each example would stay resident, and the run would grow with every step.
        self._tokens = os.open(folder / "tokens.bin", os.O_RDONLY)
        weakref.finalize(self, os.close, self._tokens)
        if os.fstat(self._tokens).st_size != 4 * about["size"]:
            raise ValueError("tokens.bin is not of the size that it was written in")
        self._layout = layout

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, position: int) -> Example:
        start, ids, labels, extras, file, number, *_ = self._index[position].tolist()
        words = np.frombuffer(os.pread(self._tokens, 4 * (ids + labels + extras), 4 * start), np.int32).copy()
        name, unit = self._files[file]
        example = Example(words[:ids], words[ids : ids + labels], Place(name, number, unit), self._layout)
        return example.with_extras(json.loads(words[-extras:].tobytes())) if extras else example

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._index["tokens"].astype(np.int64)

    @property
    def rows(self) -> NDArray[np.int64]:
        return self._index["row"]

    @property
    def hashes(self) -> NDArray[np.uint64]:
        return self._index["hash"]

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self._index["length"]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "surefit"
    return Path(os.environ.get("SUREFIT_CACHE") or default)


def tokenized(encoder: Encoder, emit: Emit) -> TokenTable:
    folder = cache_folder() / _key(encoder)
    try:
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
                written = Path(scratch, "table")
                _write(written, encoder, emit)
                try:
                    written.rename(folder)
                except OSError:
                    if not folder.is_dir():  # else another run wrote the same table meanwhile
                        raise
            trim(folder.parent)
        elif os.access(folder, os.W_OK):
            os.utime(folder)  # it is in use, and so the last to be removed
    except OSError as error:
        raise _unusable(folder, error, "set SUREFIT_CACHE to a writable folder with room") from error
    try:
        return TokenTable(folder, encoder.vocabulary.layout)
    except (OSError, ValueError) as error:
        raise _unusable(folder, error, "delete that folder; it will be made again") from error


def _unusable(folder: Path, error: Exception, hint: str) -> Diagnosis:
    return Diagnosis("cache-unusable", "cannot use the token cache", at=str(folder), saw=describe(error), help=hint)


def _write(folder: Path, encoder: Encoder, emit: Emit) -> None:
    folder.mkdir()
    files: dict[tuple[str, str], int] = {}
    digest, size = hashlib.sha256(), 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "index.bin").open("wb") as index:
        for count, example in enumerate(encoder):
            file = files.setdefault((example.place.file, example.place.unit), len(files))
            extras = example.extra_bytes()
            extras += b" " * (-len(extras) % 4)
            sizes = len(example.input_ids), len(example.labels), len(extras) // 4
            entry = (
                size,
                *sizes,
                file,
                example.place.number,
                encoder.tally.rows,
                example.tokens,
                example.length,
                example.key,
            )
            index.write(np.array(entry, INDEX).tobytes())
            tokens.write(example.input_ids.tobytes() + example.labels.tobytes() + extras)
            digest.update(example.to_bytes())
            size += sum(sizes)
            if count % 256 == 0:
                emit(Working(f"tokenizing {encoder.source.path}", encoder.tally.rows))
        for written in (tokens, index):
            written.flush()
            os.fsync(written.fileno())
    about = {"tally": asdict(encoder.tally), "digest": digest.hexdigest(), "files": list(files), "size": size}
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")


def _key(encoder: Encoder) -> str:
    tokenizer = encoder.vocabulary.tokenizer
    code = sorted(file for kind in ("py", "jinja") for file in Path(__file__).parent.rglob(f"*.{kind}"))
    shaping = [
        encoder.rows.names,
        encoder.rows.fingerprint(),
        encoder.transform and encoder.transform.digest(encoder.rows),
        encoder.source.model_dump(exclude={"weight", "format"}),
        [encoder.shape.format, encoder.objective.needs_boolean_scores, encoder.vocabulary.padding],
        [sorted(encoder.shape.columns.items()), sorted(encoder.shape.ignored), encoder.data.is_format_1],
        encoder.data.model_dump(
            exclude={"train", "eval", "eval_share", "deduplicate", "shuffle", "stream", "format", "date"}
        ),
        [encoder.max_length, encoder.vocabulary.table_size, type(encoder.vocabulary.layout).__name__],
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.special_tokens_map,
        encoder.template and encoder.template.identity,
        [version("transformers"), version("tokenizers")],
        [file.read_text(encoding="utf-8") for file in code],
    ]
    return hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:32]
