"""Runs a config's stages in order. Each is a run of its own, in a folder inside `output`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial

from surefit.config import Config, Draft
from surefit.config.stages import EarlierStage, Stage
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.distributed.placement import placement_from_env
from surefit.training.job import Job, StageLookahead
from surefit.training.result import RunResult
from surefit.training.run_folder import RunFolder
from surefit.training.summary import NOTHING_LEFT


class Pipeline:
    def __init__(
        self,
        output: str,
        stages: dict[str, Stage],
        examine: Callable[[Draft, Emit], Config],
        check_ahead: Callable[[Config, StageLookahead, Emit], Config],
        emit: Emit,
    ) -> None:
        self.folder = RunFolder(output)
        self._stages = stages
        self._examine = examine
        self._check_ahead = check_ahead
        self._emit = emit
        self._current = next(iter(stages))

    @property
    def first(self) -> Config:
        """Return the valid part of the first stage's config."""
        return next(iter(self._stages.values())).draft.examine()[0]

    def next_stage(self) -> Draft:
        """Return the first stage that is not done, or else the last."""
        name = next((name for name in self._stages if not self._is_done(name)), list(self._stages)[-1])
        self._emit(Note(f"stage {name}"))
        return self._draft(name)

    def check_all_stages(self) -> None:
        """Check the settings, data, models and memory of every stage now, so that none fails on them hours later."""
        earlier: dict[str, EarlierStage] = {}
        for name, stage in self._stages.items():
            self._current, draft = name, stage.after(earlier)
            with located_in(draft, draft.name):
                config = self._examine(draft, lambda _: None)  # the stage emits its notes when its turn comes
                if self._is_done(name):
                    earlier[name] = self._finished(name)
                    continue
                self._emit(Note(f"reading the data of stage {name}"))
                waiting = [f"stage {each}" for each, found in earlier.items() if not found.model]
                starts_from_stage = draft.place(("model", "name")) in waiting
                placement = placement_from_env(config.parallel)
                ahead = StageLookahead(not waiting, starts_from_stage, placement.size if placement else None)
                earlier[name] = EarlierStage(self._check_ahead(config, ahead, self._emit), None)

    def train(self, run: Callable[[Job], RunResult], is_main: bool) -> tuple[Config, RunResult]:
        """Run every stage, and return the config and the result of the last."""
        with ExitStack() as stack:
            if is_main:
                stack.enter_context(self._locked_and_summarized())
            for path in sorted(self.folder.path.glob("*/")):
                if path.name not in self._stages and RunFolder(path).holds_run:
                    self._emit(Note(f"{path} is not among the stages, so it is ignored", warning=True))
            self.check_all_stages()
            for number, name in enumerate(self._stages, 1):
                self._current, draft = name, self._draft(name)
                self._emit(Note(f"stage {number} of {len(self._stages)}: {name}"))
                with located_in(draft, draft.name):
                    config = self._examine(draft, self._emit)
                    self._refuse_if_built_on(name, partial(run, Job(config, check_only=True)))
                    result = run(Job(config))
            if is_main:
                self.folder.write_summary("done", result.step, stage=name, eval_loss=result.eval_loss)
        return config, result

    @contextmanager
    def _locked_and_summarized(self) -> Iterator[None]:
        with self.folder.locked():
            if self.folder.holds_run and "stage" not in self.folder.summary():
                message = f"{self.folder.path} holds a run without stages, and this config has stages"
                raise Diagnosis("output-in-use", message, help="set output to a new folder")
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                summary = self._run_of(self._current).summary()
                begun = summary.get("status") in ("stopped", "interrupted")
                result = replace(RunResult.of(error), step=summary.get("step", 0), begun=begun)
                if isinstance(error, Diagnosis):
                    result = replace(result, status="stopped" if error.during_training else "refused")
                self.folder.record_failure(result, self._emit, stage=self._current)
                raise

    def _refuse_if_built_on(self, name: str, check: Callable[[], RunResult]) -> None:
        names = list(self._stages)
        later = [each for each in names[names.index(name) + 1 :] if self._run_of(each).holds_run]
        if later and not (self._has_ended(name) and check().plan == asdict(NOTHING_LEFT)):
            message = f"stage {name} would train again, but stage {later[0]} has already started from its result"
            folders = ", ".join(str(self._run_of(each).path) for each in later)
            raise Diagnosis("run-changed", message, help=f"undo the change, or move {folders} away")

    def _draft(self, name: str) -> Draft:
        names = list(self._stages)
        return self._stages[name].after({each: self._finished(each) for each in names[: names.index(name)]})

    def _finished(self, name: str) -> EarlierStage:
        return EarlierStage(self._run_of(name).config(), str(self._run_of(name).model))

    def _is_done(self, name: str) -> bool:
        """A stage whose model is damaged is not done: it rebuilds that model when its turn comes."""
        if not self._has_ended(name):
            return False
        from surefit.training.trained_model import damage_of

        return not damage_of(self._run_of(name), self._stages[name].draft.at(("model", "trust_remote_code")) is True)

    def _has_ended(self, name: str) -> bool:
        return self._run_of(name).summary().get("status") == "done"

    def _run_of(self, name: str) -> RunFolder:
        return RunFolder(self.folder.path / name)


@contextmanager
def located_in(draft: Draft, default: str = "") -> Iterator[None]:
    """Give a diagnosis from the block the place at which its key was set, or else the `default` place."""
    try:
        yield
    except Diagnosis as diagnosis:
        draft.locate(diagnosis)
        diagnosis.at = diagnosis.at or default
        raise
