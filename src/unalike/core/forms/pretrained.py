"""The files of a pretrained Hugging Face model: where they are, and their digest."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from unalike.core.errors import InputError, printable, quoted, require

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHTS = ("model.safetensors", "model-*.safetensors")
_FILES = (
    *(*_WEIGHTS, "model.safetensors.index.json", "config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "spm.model", "sentence*.model"),
)
"""All that is fetched. None is code or a pickle."""
# With these, transformers would go on to load other files or code.
_DETOURS = ("quantization_config", "transformers_weights", "configuration_files")


@dataclass(frozen=True)
class Pretrained:
    """`digest` covers the weights, their settings and the tokenizer."""

    name: str
    folder: Path
    digest: str

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds a call to transformers, which then says nothing, or raises InputError."""
        from transformers.utils import logging

        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # Its errors share no base class.
            raise InputError(
                f"The encoder {quoted(self.name, 300)} does not load: {_reason(error)}. Give one "
                "whose files are whole, and that needs no code of its own."
            ) from error
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def is_folder(name: str) -> bool:
    """By its spelling alone, so that a name means the same in any working directory."""
    return name.startswith((".", "~", "/")) or Path(name).is_absolute()


def find_pretrained(name: str, fetch: bool = True) -> Pretrained:
    """A folder, or a name on the Hub. A copy in the Hub's cache is used without asking again."""
    require("text", "data.text", "transformers", "peft")
    folder = Path(name).expanduser() if is_folder(name) else _from_hub(name, fetch)
    try:
        if fault := _fault(folder):
            raise InputError(f"The encoder {quoted(name, 300)} {fault}.")
        files = sorted(file for pattern in _FILES for file in folder.glob(pattern))
        marks = [(f.name, _digest(f, f.stat().st_size, f.stat().st_ctime_ns)) for f in files]
    except OSError as error:
        raise InputError(
            f"The encoder {quoted(name, 300)} cannot be read: {error.strerror}. Check its files."
        ) from None
    return Pretrained(name, folder, hashlib.sha256(json.dumps(marks).encode()).hexdigest())


def _from_hub(name: str, fetch: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if not _HUB_NAME.fullmatch(name):
        raise InputError(
            f"data.text.encoder is {quoted(name)}, which is no name on the Hub. "
            + ('Start a folder with "./".' if fetch else "Set it to this site's copy, with --set.")
        )
    with suppress(ValueError):
        config = try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and _is_whole(Path(config).parent):
            return Path(config).parent
    if not fetch:
        raise InputError(
            f"The run uses the encoder {quoted(name, 300)}, and a site fetches nothing on the "
            f"coordinator's word. If you trust it, run `hf download {name}`, and join again."
        )
    try:
        return Path(snapshot_download(name, allow_patterns=list(_FILES)))
    except Exception as error:  # The Hub's errors and the network's share no base class.
        raise InputError(
            f"The encoder {quoted(name, 300)} cannot be fetched: {_reason(error)}. Check its name "
            'and the network; or, if it is a folder, start it with "./".'
        ) from error


def _is_whole(folder: Path) -> bool:
    """Other programs may have fetched only the tokenizer, or only the weights."""
    return _has(folder, *_WEIGHTS) and _has(folder, "tokenizer.json", "vocab.*", "*.model")


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _fault(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "is not a folder with a config.json. Check data.text.encoder, or put the folder back"
    if not _has(folder, *_WEIGHTS):
        return "has no model.safetensors, and pickled weights are never loaded. Convert them"
    if not _is_whole(folder):
        return "has no tokenizer. Save one beside it, with save_pretrained"
    if (folder / "adapter_config.json").exists():
        return "has adapters of its own. Merge them, and save the model in a new folder"
    try:
        config = json.loads((folder / "config.json").read_bytes())
        detour = next((key for key in _DETOURS if config.get(key)), None)
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
        if not set(shards) <= {file.name for file in folder.glob(_WEIGHTS[1])}:
            return "lacks a safetensors file that its index lists. Get it again"
    except (ValueError, AttributeError, KeyError, TypeError):
        return "has a damaged config.json, or a damaged index. Get it again"
    return detour and f"has {quoted(detour)} in its config.json. Give one with plain weights"


@cache
def _digest(file: Path, *version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _reason(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:200].rstrip(". "))
