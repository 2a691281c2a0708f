"""Writes a `datasets.Dataset` that stands in a config to a file, since ranks are new processes."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from surefit.diagnoses import Diagnosis, describe

DEEPEST = 6  # stages.NAME.data.train.0.path


def with_datasets_saved(value: Any, depth: int = 0) -> Any:
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if depth > DEEPEST:
        return value
    if datasets and isinstance(value, datasets.Dataset):
        return _saved(value)
    if pandas and isinstance(value, pandas.DataFrame):
        raise Diagnosis("bad-config", "a DataFrame is not a source", help="give datasets.Dataset.from_pandas(frame)")
    if datasets and isinstance(value, datasets.DatasetDict):
        hint = f"give one of its splits: {', '.join(map(str, value))}"
        raise Diagnosis("bad-config", "a DatasetDict does not say which rows are meant", help=hint)
    if datasets and isinstance(value, datasets.IterableDataset | datasets.IterableDatasetDict):
        hint = "name its files or its Hub id with data.stream, or give Dataset.from_list(list(rows.take(N)))"
        raise Diagnosis("bad-config", "an IterableDataset cannot pass to the ranks' processes", help=hint)
    if isinstance(value, Mapping):
        return {key: with_datasets_saved(each, depth + 1) for key, each in value.items()}
    return [with_datasets_saved(each, depth + 1) for each in value] if isinstance(value, list | tuple) else value


def _saved(dataset: Any) -> str:
    """Named for its content, so that the same rows resume the same run."""
    from surefit.data.cache import cache_folder

    folder, digest = cache_folder() / "datasets", hashlib.sha256()
    # A transform is part of the rows; a format such as torch's is not.
    rows = dataset if dataset.format["type"] == "custom" else dataset.with_format(None)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with (partial := Path(scratch, "rows")).open("wb") as file:
                for row in rows:
                    digest.update(line := json.dumps(row, default=_plain).encode() + b"\n")
                    file.write(line)
            return str(partial.replace(folder / f"dataset-{digest.hexdigest()[:16]}.jsonl"))
    except OSError as error:
        hint = "set SUREFIT_CACHE to a writable folder with room"
        raise Diagnosis(
            "cache-unusable", f"cannot write the dataset to {folder}", saw=describe(error), help=hint
        ) from error


def _plain(value: Any) -> Any:
    """What has no text, such as bytes or an image, becomes an object, which is refused if it is trained on."""
    if isinstance(value, date | time | Decimal):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else {"type": type(value).__name__}
