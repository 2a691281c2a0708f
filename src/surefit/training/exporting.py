"""The end of a run: its checkpoint becomes a standard model, which is reloaded and compared."""

import gc
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from surefit.checkpoints.atomic import new_folder, scratch_for
from surefit.checkpoints.export import confirm_export, save_standard, set_generation, take_likeness
from surefit.checkpoints.store import Checkpoint
from surefit.data.corpus import Corpus
from surefit.events import Emit, Working
from surefit.training.assembling import Assembled


def export_model(path: Path, held: list[Assembled], checkpoint: Checkpoint, corpus: Corpus, emit: Emit) -> float:
    """Frees the run in `held`. Returns how far the reloaded model's loss is from the trained one's."""
    emit(Working("exporting", 0))
    run, tokenizer = held.pop(), corpus.tokenizer_for_export()
    likeness = run.engine.call(run.model, partial(take_likeness, run.model, tokenizer, run.probes))
    source, blank, world, scatter = run.config.model, run.blank, run.engine.site.world, run.engine.site.scatter
    run.engine.close()
    del run
    gc.collect()
    weights, difference = checkpoint.weights(), 0.0
    with new_folder(path) if world.leads else nullcontext(scratch_for(path)) as folder:
        if world.leads:
            set_generation(blank.network, tokenizer, source, corpus.stop_tokens())
            save = partial(blank.save, weights=weights, ranks=world.size if scatter.enabled else 1)
            save_standard(folder, blank.network, tokenizer, source, save)
        del blank
        world.wait("the export's files")
        if world.leads or scatter.enabled:
            difference = confirm_export(folder, source, likeness, weights, scatter, emit)
        world.wait("the check of the export")
    return difference
