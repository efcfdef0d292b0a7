"""The files of a local folder or a Hugging Face repository."""

import re
from pathlib import Path
from typing import Any

from taktd.engines.documents import read_json
from taktd.engines.errors import CheckpointError

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Repository:
    """A local folder or a Hugging Face repository that holds a checkpoint, a tokenizer or a dataset.

    Only the files that are asked for are fetched: a backbone's 2 GB of weights are never needed.
    """

    def __init__(
        self, name: str, *, repo_type: str = "model", revision: str | None = None, cache: Path | None = None
    ) -> None:
        self.name = name
        self.folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else None
        self._repo_type = repo_type
        self._revision, self._cache = revision, cache
        if Path(name).expanduser().is_file():
            raise CheckpointError(f"{name} is a file. Give the folder that holds it.")
        if self.folder is None and not REPOSITORY_ID.fullmatch(name):
            raise CheckpointError(f"{name} is neither a folder nor a Hugging Face id (owner/name)")

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the source has no such file."""
        if self.folder is None:
            return self._download(filename)
        path = self.folder / filename
        return path if path.is_file() else None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise CheckpointError(f"{self.name} has no {filename}")
        return path

    def json(self, filename: str) -> dict[str, Any]:
        return read_json(self.require(filename), CheckpointError)

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        place: dict[str, Any] = {"repo_type": self._repo_type, "revision": self._revision, "cache_dir": self._cache}
        try:
            path = Path(hf_hub_download(self.name, filename, **place))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as cause:  # The HTTP library's errors share no base with the hub's own.
            if try_to_load_from_cache(self.name, filename, **place):
                return None  # Offline, and the cache remembers that the repository has no such file.
            raise CheckpointError(
                f"{self.name} is not a folder here, and fetching its {filename} from Hugging Face failed "
                f"({type(cause).__name__}). Check the name and the connection; "
                "a private repository needs `hf auth login`."
            ) from cause
        # Later files come from the same commit, even if training pushes a new one meanwhile.
        self._revision = path.parents[filename.count("/")].name
        return path
