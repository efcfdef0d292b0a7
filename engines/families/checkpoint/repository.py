"""The files of a local folder or a Hugging Face repository, and the tokenizer among them."""

import re
from pathlib import Path
from typing import Any

from taktd.engines.documents import read_json
from taktd.engines.errors import CheckpointError

_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The tokenizer classes that are understood.
_AS_SAVED = ("PreTrainedTokenizerFast", "TokenizersBackend")
_GEMMA = ("GemmaTokenizer", "GemmaTokenizerFast")
_GPT2 = ("GPT2Tokenizer", "GPT2TokenizerFast")


class Repository:
    """A local folder or a Hugging Face repository that holds a checkpoint, a tokenizer or a dataset.

    Only the files that are asked for are fetched: a backbone's 2 GB of weights are never needed.
    """

    def __init__(self, name: str, *, repo_type: str = "model", revision: str | None = None) -> None:
        self.name = name
        self.folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else None
        self._repo_type = repo_type
        self._revision = revision
        if Path(name).expanduser().is_file():
            raise CheckpointError(f"{name} is a file. Give the folder that holds it.")
        if self.folder is None and not _REPOSITORY_ID.fullmatch(name):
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

        try:
            path = Path(hf_hub_download(self.name, filename, repo_type=self._repo_type, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as cause:  # The HTTP library's errors share no base with the hub's own.
            if try_to_load_from_cache(self.name, filename, revision=self._revision, repo_type=self._repo_type):
                return None  # Offline, and the cache remembers that the repository has no such file.
            raise CheckpointError(
                f"{self.name} is not a folder here, and fetching its {filename} from Hugging Face failed "
                f"({type(cause).__name__}). Check the name and the connection; "
                "a private repository needs `hf auth login`."
            ) from cause
        # Later files come from the same commit, even if training pushes a new one meanwhile.
        self._revision = path.parents[filename.count("/")].name
        return path


def read_tokenizer(source: Repository) -> dict[str, Any]:
    """The contents of a tokenizer.json that gives the ids that transformers 5 gives."""
    definition = source.json("tokenizer.json") | {"padding": None, "truncation": None}
    settings = source.json("tokenizer_config.json")
    tokenizer_class = settings.get("tokenizer_class")
    if tokenizer_class in _GPT2:
        # transformers keeps the vocabulary and rebuilds the rest. That drops SmolVLM2's rule for
        # digits, and so changes the ids of an instruction such as "move to  42".
        prefix_space = bool(settings.get("add_prefix_space"))
        definition["normalizer"] = None
        definition["pre_tokenizer"] = {
            "type": "ByteLevel",
            "add_prefix_space": prefix_space,
            "trim_offsets": True,
            "use_regex": True,
        }
    elif tokenizer_class in _GEMMA:
        # The same, and here it keeps tokenizer.json's way of adding <bos>, whatever the settings say.
        definition["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        definition["pre_tokenizer"] = None
        definition["model"] = (definition.get("model") or {}) | {
            "fuse_unk": True,
            "byte_fallback": True,
            "dropout": None,
        }
        settings = {"split_special_tokens": settings.get("split_special_tokens")}
    elif tokenizer_class not in _AS_SAVED:
        raise CheckpointError(f"{source.name}: tokenizer_class {tokenizer_class!r} is not supported")
    for option in ("add_bos_token", "add_eos_token", "split_special_tokens"):
        if settings.get(option):
            raise CheckpointError(f"{source.name}: {option} in tokenizer_config.json is not supported")
    return definition
