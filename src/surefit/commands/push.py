"""`surefit push`: a model to a repository on the Hub."""

import glob
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from surefit.commands.export import export
from surefit.commands.export_scratch import scratch_in
from surefit.commands.model_files import files_to_publish, is_loaded
from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.events import Emit, Note
from surefit.models.saved_model import is_adapter
from surefit.training.trained_model import TrainedModel


def push(name: str, repository: str, merged: bool, public: bool, trust_remote_code: bool, emit: Emit) -> str:
    """`name` is a run, a model folder or a GGUF file. Returns the repository's address."""
    path = Path(name).expanduser()
    is_file = path.is_file() and path.suffix.lower() == ".gguf"
    if not (is_file or path.is_dir()):
        raise Diagnosis("model-not-found", f"there is no run, model folder or GGUF file at {name}")
    with ExitStack() as stack:
        if is_file:
            _require_whole_gguf(path)
        else:
            finished = TrainedModel.find(name, trust_remote_code)
            path = Path(finished.name)
            if is_adapter(path) and not merged and Path(finished.weights.name).exists():
                message = f"this adapter's base is the folder {finished.weights.name}, which others do not have"
                raise Diagnosis("cannot-push", message, help="add --merge")
        try:
            hub = HfApi()
            hub.whoami()  # what can refuse soon does, and a refused export makes no repository
            if hub.repo_exists(repository):
                _repository(repository, public)
            if not is_file and (finished.run or (merged and is_adapter(path))):
                path = stack.enter_context(scratch_in(path.resolve().parent)) / "export"
                export(finished, path, merged, None, emit)
            names = [] if is_file else list(map(glob.escape, files_to_publish(path, emit)))
            address = _repository(repository, public)
            emit(Note(f"uploading to the {'public' if public else 'private'} repository {address.repo_id}"))
            if is_file:
                hub.upload_file(path_or_fileobj=path, path_in_repo=path.name, repo_id=address.repo_id)
            else:
                # Left from an earlier model, these would be loaded with the new one. The history keeps them.
                stale = [glob.escape(each) for each in hub.list_repo_files(address.repo_id) if is_loaded(each)]
                hub.upload_folder(
                    folder_path=path, repo_id=address.repo_id, allow_patterns=names, delete_patterns=stale or None
                )
        except Diagnosis:
            raise
        except Exception as error:
            hint = "log in with `hf auth login`, using a token that may write; the name is USER/MODEL"
            raise Diagnosis("cannot-push", f"cannot push to {repository}", saw=describe(error), help=hint) from error
    return str(address)


def _require_whole_gguf(path: Path) -> None:
    from gguf import GGUFReader

    try:
        if not GGUFReader(path).tensors:
            raise Diagnosis("bad-weights", f"{path} holds no tensors", help="export the model again")
    except (OSError, ValueError, IndexError) as error:
        raise Diagnosis("bad-weights", f"{path} is no whole GGUF file", saw=describe(error)) from error


def _repository(name: str, public: bool) -> Any:
    """One that exists keeps its visibility, so that must be the one that is asked for."""
    hub = HfApi()
    address = hub.create_repo(name, private=not public, exist_ok=True)
    if bool(hub.repo_info(address.repo_id).private) == public:
        message = f"{address.repo_id} exists, and is {'private' if public else 'public'}"
        raise Diagnosis("cannot-push", message, help=f"{'leave out' if public else 'add'} --public, or give a new name")
    return address
