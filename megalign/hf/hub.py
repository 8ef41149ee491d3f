"""Find a model's files in a local folder, or download them from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from megalign.errors import UserError, explain_read_errors, first_line
from megalign.hf.run_checkpoints import description_folder

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
OPTIONAL_FILES = ["*.md", "*.yaml", "*.model.v*", "LICEN[CS]E*", "NOTICE*", "COPYING*"]
"""Files that no run needs, but which an export keeps."""


def locate_model(name: str, trust_remote_code: bool) -> Path:
    """Return a model's local folder. For a model on the hub, download all that is needed except the weights.

    For a run's checkpoint, return the folder that has its config and its tokenizer.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return description_folder(path) or path
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"model {name} was not found: there is no such folder")
    try:
        with disable_progress_bars():
            patterns = [*SMALL_FILES, "*.py"] if trust_remote_code else SMALL_FILES
            try:
                return Path(snapshot_download(name, allow_patterns=[*patterns, *OPTIONAL_FILES]))
            except LocalEntryNotFoundError:
                # The hub cannot be reached, and the cache may lack only optional files.
                return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except Exception as error:
        raise UserError(f"model {name} was not found, as a folder or on the hub ({first_line(error)})") from error


def locate_weight_file(name: str, folder: Path, file: str) -> Path:
    """Return the local path of a weight file of the model that `locate_model` has found in `folder`."""
    if (folder / file).is_file():
        return folder / file
    if not Path(name).expanduser().is_dir():
        with explain_read_errors(f"{file} of {name}"):
            try:
                # A snapshot's folder is named for its commit, so the weights belong to the config that we read.
                return Path(hf_hub_download(name, file, revision=folder.name))
            except EntryNotFoundError:
                pass
    raise UserError(f"model {name} has no {file}; only safetensors weights are read, never pickled ones")


def download_model(name: str) -> None:
    """Download a model from the hub, with all its weights."""
    snapshot_download(name, allow_patterns=[*SMALL_FILES, "model*.safetensors"])
