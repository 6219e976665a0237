"""Where a model's files come from: a folder, a bucket or the hub. Only those asked for by name are downloaded."""

import json
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from vaultgemma.errors import InputError
from vaultgemma.storage import files

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
OUR_KEY = "vaultgemma"  # Of what an export adds to transformers' own JSON files.
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<model>\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CHUNK_BYTES = 2**26
_FILE_SUFFIXES = (".json", ".model", ".safetensors", ".bin", ".gguf", ".pt", ".yaml", ".txt")


class Source:
    """A local folder."""

    commit: str | None = None  # On the hub, once a file has been found. All the others then come from it.

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name = str(folder)
        # This goes into reports and exports, where a path would be a leak.
        self.public_name = folder.resolve().name

    def find(self, name: str) -> Path | None:
        """The local path of one of the model's files, if it has that file."""
        path = self._folder / name
        return path if path.is_file() else None

    def lacks(self, what: str, fix: str) -> InputError:
        return InputError(f"{self.name} has no {what}. {fix}")

    def content(self, name: str) -> bytes | None:
        try:
            path = self.find(name)
            return path.read_bytes() if path else None
        except OSError as error:
            raise InputError(f"{self.name}/{name} cannot be read: {error.strerror}. Check its permissions.") from None

    def record(self, name: str) -> dict[str, Any] | None:
        """A file that holds a JSON object."""
        if (content := self.content(name)) is None:
            return None
        try:
            record = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name}/{name} is not JSON ({error}). Mend it, or copy it again.") from None
        if not isinstance(record, dict):
            raise InputError(f"{self.name}/{name} is not a JSON object. Copy or download it again.")
        return record

    def sealed(self, name: str, version: int, within: str | None = None) -> dict[str, Any] | None:
        """Our entry in a JSON file, if it has one. `version` is the newest format that the caller understands."""
        record = self.record(name) or {}
        if within:
            record = record[within] if isinstance(record.get(within), dict) else {}
        if OUR_KEY not in record:
            return None
        entry = record[OUR_KEY]
        try:
            is_newer = entry["version"] > version
            stated_digest = entry.pop("digest")
            is_intact = stated_digest == files.digest(entry)
        except (KeyError, TypeError, ValueError):
            raise self.damaged(name, "is not the record that was written") from None
        if is_newer:
            raise InputError(
                f"{self.name}/{name} has format version {entry['version']}, and this release reads up to {version}. "
                "Upgrade vaultgemma."
            )
        if not is_intact:
            raise self.damaged(name, "does not match its digest")
        return entry

    def damaged(self, name: str, fault: str) -> InputError:
        return InputError(f'"{OUR_KEY}" in {self.name}/{name} {fault}. Restore it, or export the model again.')


class _InBucket(Source):
    """A folder in a bucket. The readers map their files, so each is copied to a private folder that ends with this."""

    def __init__(self, folder: Path) -> None:
        self._remote, self.name, self.public_name = folder, str(folder), folder.name
        self._copies: Path | None = None

    def find(self, name: str) -> Path | None:
        if self._copies is None:
            self._copies = Path(tempfile.mkdtemp(prefix="vaultgemma-"))
            weakref.finalize(self, shutil.rmtree, self._copies, ignore_errors=True)
        if not (copy := self._copies / name).exists():
            if not (self._remote / name).exists():
                return None
            copy.parent.mkdir(exist_ok=True)
            partial = files.partial_name(copy)
            with (self._remote / name).open("rb") as original, partial.open("wb") as written:
                shutil.copyfileobj(original, written, _CHUNK_BYTES)
            partial.rename(copy)
        return copy


class _Repository(Source):
    """A repository on the hub, named as owner/model or owner/model@revision."""

    def __init__(self, name: str) -> None:
        self.name = self.public_name = name
        self._id, _, self._revision = name.partition("@")
        self.commit = self._revision if _COMMIT.fullmatch(self._revision) else None
        self._is_out_of_reach = False

    def find(self, name: str) -> Path | None:
        import huggingface_hub  # Late, so that local models do not load it.
        from huggingface_hub import constants, errors

        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            # Without a network, asking again for a file that is known to be absent would wait through the retries.
            cached = huggingface_hub.try_to_load_from_cache(self._id, name, revision=self.commit)
            if self.commit and cached is huggingface_hub._CACHED_NO_EXIST:
                return None
            revision = self.commit or self._revision or None
            path = Path(huggingface_hub.hf_hub_download(self._id, name, revision=revision))
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is a gated repository. Accept its licence at {constants.ENDPOINT}/{self._id}, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.name} is neither a folder here nor a model on the hub. Check the spelling; for a private "
                "repository, run `hf auth login` or set HF_TOKEN."
            ) from None
        except errors.EntryNotFoundError as error:
            self._is_out_of_reach |= isinstance(error, errors.LocalEntryNotFoundError)
            return None
        except MemoryError:
            raise
        except Exception as error:  # The client lets those of its HTTP library through, and that library varies.
            raise InputError(
                f"{name} of {self.name} could not be downloaded: {str(error).strip()} Try again, or give a folder."
            ) from None
        # The cache's folder is named after the commit. Without it, a push could mix the files of two models.
        self.commit = path.parents[name.count("/")].name
        return path

    def lacks(self, what: str, fix: str) -> InputError:
        if not self._is_out_of_reach:
            return super().lacks(what, fix)
        return InputError(
            f"{self.name} is not a folder here, the cache has no {what} for it, and the hub refused or did not answer. "
            "Check the spelling, the network, HF_HUB_OFFLINE and, for a gated or private model, HF_TOKEN."
        )


def write_json(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps(record, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def is_hub_name(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None


def is_on_hub(name: str) -> bool:
    """Whether a name is taken for a repository's. What is plainly a path is never sent to the hub."""
    parts = _HUB_NAME.fullmatch(name)
    return parts is not None and not Path(parts["owner"]).exists() and not parts["model"].endswith(_FILE_SUFFIXES)


def at_commit(name: str, commit: str | None) -> str:
    """The name that finds a repository as it was at a commit. With none, as for a folder, the name itself."""
    return f"{name.partition('@')[0]}@{commit}" if commit else name


def locate(name: str | Path) -> Source | None:
    """A Hugging Face folder or repository, or None."""
    path = files.stored_path(name)
    if files.is_remote(path):
        return _InBucket(path) if _holds_model(path) else None
    if path.exists():
        return Source(path) if path.is_dir() and _holds_model(path) else None
    return _Repository(name) if isinstance(name, str) and is_on_hub(name) else None


def _holds_model(folder: Path) -> bool:
    return any(name in (CONFIG, ADAPTER_CONFIG) or name.endswith(".safetensors") for name in files.entries(folder))
