"""The end of a run: its checkpoint becomes a standard model, which is reloaded and compared."""

import gc
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from surefit.checkpoint.atomic import new_folder, scratch_for
from surefit.checkpoint.export import confirm_export, fingerprint_of, mismatch, save_standard, set_generation
from surefit.checkpoint.skeleton import ExportSkeleton
from surefit.checkpoint.store import Checkpoint
from surefit.config import Config
from surefit.core.events import Working
from surefit.core.reporter import Reporter
from surefit.data.corpus import Corpus
from surefit.distributed.engine import Site
from surefit.models.build import weights_dtype
from surefit.models.host_memory import return_free_memory
from surefit.models.manifest import LOADING_KEYS, Manifest
from surefit.training.lineage import trainings
from surefit.training.provenance import Origin
from surefit.training.trainer import Assembled


def export_model(
    path: Path, held: list[Assembled], checkpoint: Checkpoint, corpus: Corpus, origin: Origin, reporter: Reporter
) -> tuple[float, Manifest | None]:
    """Free the run in `held`. Return how far the reloaded model's loss is off, and on rank 0 the manifest."""
    reporter.emit(Working("exporting", 0))
    run = held.pop()
    tokenizer, dtype = corpus.tokenizer_for_export(), weights_dtype(run.config, run.model.hardware)
    fingerprint = run.engine.call(run.model, partial(fingerprint_of, run.model, tokenizer, run.probes, dtype))
    config, blank, site = run.config, run.blank, replace(run.engine.site, relieve=lambda *_: None)  # it holds the model
    world, difference, faults = site.world, 0.0, list[str]()
    run.engine.close()
    del run
    gc.collect()
    return_free_memory()
    with new_folder(path) if world.is_main else nullcontext(scratch_for(path)) as folder:
        if world.is_main:
            write_model(folder, config, blank, checkpoint, corpus, site)
        del blank
        world.wait("the export's files")
        if world.is_main or site.loader.enabled:
            weights = checkpoint.weights()
            difference, faults = confirm_export(folder, config.model, fingerprint, weights, site.loader, reporter.emit)
        if found := world.first_of("the check of the export", faults):
            reporter.fail(mismatch("\n".join(found[:4])))
        manifest = _write_manifest(folder, config, checkpoint.step, origin) if world.is_main else None
    return difference, manifest


def _write_manifest(folder: Path, config: Config, step: int, origin: Origin) -> Manifest:
    loading = config.model.model_dump(mode="json", include=LOADING_KEYS, exclude_defaults=True)
    needs = {"base": origin["base"], "loading": loading} if config.adapter else {}
    return Manifest.write(folder, **needs, precision=config.train.precision, trainings=trainings(config, step))


def write_model(
    folder: Path, config: Config, blank: ExportSkeleton, checkpoint: Checkpoint, corpus: Corpus, site: Site
) -> None:
    tokenizer, ranks = corpus.tokenizer_for_export(), site.world.size if site.loader.enabled else 1
    set_generation(blank.network, tokenizer, config.model, corpus.stop_tokens())
    save = partial(blank.save, weights=checkpoint.weights(), ranks=ranks)
    save_standard(folder, blank.network, tokenizer, config.model, save)
