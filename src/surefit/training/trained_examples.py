"""Records which examples a model has been trained on, so that a run which continues it is not judged on those."""

import base64
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surefit.checkpoint.atomic import write_recorded
from surefit.config import Config
from surefit.data.corpus import Corpus
from surefit.training.run_folder import RunFolder
from surefit.training.trained_model import run_of_model

FILE = ".trained-examples"  # holds a 64-bit hash of each example's tokens, in base64


def trained_before(config: Config) -> NDArray[np.uint64]:
    """Return the hashes that the runs behind this config's starting model and adapter have recorded."""
    starts = filter(None, [config.model.name, config.adapter.init_from if config.adapter else None])
    runs = filter(None, (run_of_model(Path(start)) for start in starts))
    recorded = (base64.b64decode((run.path / FILE).read_bytes()) for run in runs if run.files.owns(run.path / FILE))
    return np.frombuffer(b"".join(recorded), np.uint64)


def record_trained(run: RunFolder, config: Config, corpus: Corpus) -> None:
    own = (subset.table.hashes[subset.positions] for subset in corpus.subsets)
    hashes = np.unique(np.concatenate([trained_before(config), *own]))
    write_recorded(run.files, run.path / FILE, base64.b64encode(hashes.tobytes()).decode())
