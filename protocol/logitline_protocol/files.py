"""The files of a checkpoint: a folder, a GGUF file, or one commit of a model on the Hugging Face hub."""

import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from logitline_protocol.engine import LoadError
from logitline_protocol.gguf import names
from logitline_protocol.gguf.header import Header, read_header
from logitline_protocol.gguf.settings import saved_as

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# A repository that holds only a tokenizer, or only an adapter, has no config.json.
_LANDMARKS = (CONFIG, "tokenizer_config.json", "tokenizer.json", ADAPTER_CONFIG)
_OWN_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_GATED = "is gated: accept its licence on its hub page, and set HF_TOKEN or run `hf auth login`"
_FOR_GGUF = " (for GGUF files, add a quantization, as in NAME:Q4_K_M)"

Shape = TypeVar("Shape")


class _AdapterOrigin(msgspec.Struct):
    base_model_name_or_path: str | None = None
    revision: str | None = None


class Files:
    """`name` is a folder, a GGUF file or a hub name. Every method raises LoadError.

    NAME:QUANTIZATION picks a GGUF file, which stands for all others. A hub name may end in @REVISION.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = self._place = name  # the folder or repository
        self._gguf_file = ""  # within that, the first of its parts
        self.commit: str | None = None  # a folder has none
        self._obstacle = ""  # why only the cache can be used
        # Unlike Path's methods, those of os.path raise nothing for a name that is too long.
        if os.path.exists(name) or os.path.isdir(name.rpartition(":")[0]):
            if revision is not None:
                raise LoadError(f"{name} is on this machine, and only a model on the hub has a revision")
            self._find_local_gguf()
            return
        if name.endswith(".gguf") and ":" not in name:
            raise LoadError(f"there is no file {name}; for one on the hub, write NAME:FILE.gguf")
        if name.startswith((".", "/", "~")):
            raise LoadError(f"{name} is neither a folder nor a model on the hub: there is no such folder")
        self.name, _, suffix = name.partition("@")
        if suffix and revision and not _is_commit(revision):
            raise LoadError(f"{name} names a revision already, so it cannot go with the revision {revision}")
        revision = revision or suffix or "main"
        self._place, _, quantization = self.name.partition(":")
        if quantization:
            self.commit = self._resolve_gguf(quantization, revision)
        else:
            self.commit = revision if _is_commit(revision) else self._resolve(revision)

    @property
    def pinned_name(self) -> str:
        """A name that gives these same files, whatever is pushed to the hub later."""
        return f"{self.name}@{self.commit}" if self.commit else self.name

    @cached_property
    def gguf(self) -> Header | None:
        """That of the first part, which has all the metadata."""
        return read_header(self._gguf_part(self._gguf_file)) if self._gguf_file else None

    def gguf_parts(self, announce: Callable[[str], None]) -> list[Path]:
        return [self._gguf_part(file, announce) for file in names.parts(self._gguf_file)]

    def find(self, file: str, announce: Callable[[str], None] | None = None) -> Path | None:
        return None if self._gguf_file else self._find(file, announce)

    def _gguf_part(self, file: str, announce: Callable[[str], None] | None = None) -> Path:
        if (path := self._find(file, announce)) is None:
            raise self.lacks(f"lacks its part {file}")
        return path

    def _find(self, file: str, announce: Callable[[str], None] | None) -> Path | None:
        if self.commit is None:
            path = Path(self._place, file)
            return path if os.path.isfile(path) else None
        # Imported here because a model in a folder does not need to wait for it.
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        try:
            # A commit never changes, so the cache is also right about the files that it lacks.
            cached = try_to_load_from_cache(self._place, file, revision=self.commit)
            if cached is not None or self._obstacle:
                return Path(cached) if isinstance(cached, str) else None
            if announce:
                announce(f"downloading {file} of {self.name}")
            return Path(hf_hub_download(self._place, file, revision=self.commit))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.RepositoryNotFoundError) as error:
            if _is_plain_404(error):
                return None
            # Offline or without access, a model is what the cache has of it.
            if file == CONFIG and not isinstance(error, errors.LocalEntryNotFoundError):
                raise self._refusal(error, file, self.commit) from None
            gated = isinstance(error, errors.GatedRepoError)
            self._obstacle = f", or it {_GATED}" if gated else ", or the hub cannot be reached"
            if not constants.HF_HUB_OFFLINE:
                # Even a file that may be absent can hold a chat template, or end-of-sequence ids.
                what = f"{file}, and any other file of {self.name} that is not cached"
                print(f"warning: the hub does not give {what}: going on without", file=sys.stderr)
            return None
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise self._refusal(error, file, self.commit) from None

    def json(self, file: str, shape: type[Shape]) -> Shape | None:
        if self.gguf and (implied := saved_as(self.gguf, file)) is not None:
            return converted(implied, shape, self.name)
        if (path := self.find(file)) is None:
            return None
        try:
            # Python wrote these files, so they may hold NaN and Infinity, which msgspec does not read.
            content = json.loads(path.read_bytes())
        except (ValueError, OSError, RecursionError) as error:
            raise LoadError(f"{path} cannot be read as JSON: {one_line(error)}") from None
        return converted(content, shape, file)

    def config(self) -> dict[str, Any]:
        config = self.json(CONFIG, dict[str, Any])
        if self._holds_adapter():
            raise LoadError(
                f"{self.name} holds a PEFT adapter ({ADAPTER_CONFIG}), where a whole model is needed: "
                "give its base, and load the adapter with --lora or /v1/load_lora_adapter"
            )
        if config is None:
            raise self.lacks(f"has no {CONFIG}{_FOR_GGUF}")
        return config

    def base(self) -> "Files | None":
        """The model that this adapter was trained on. None if these files are no adapter."""
        if not self._holds_adapter():
            return None
        if any(map(self.find, _OWN_WEIGHTS)):
            raise LoadError(f"{self.name} holds both a model and a PEFT adapter: save each in its own folder")
        origin = self.json(ADAPTER_CONFIG, _AdapterOrigin)
        way_on = "serve the base, and give the adapter with --lora"
        if not (origin and (name := origin.base_model_name_or_path)):
            raise LoadError(f"{self.name} holds a PEFT adapter that does not name its base: {way_on}")
        try:
            return Files(name, None if os.path.isdir(name) else origin.revision)
        except LoadError as error:
            raise LoadError(
                f"{self.name} holds a PEFT adapter, whose base {one_line(error)}; {way_on}"
            ) from None

    def _holds_adapter(self) -> bool:
        # A merged model may have been saved beside its adapter's config, which alone changes nothing.
        has_weights = map(self.find, ("adapter_model.safetensors", "adapter_model.bin"))
        return bool(self.find(ADAPTER_CONFIG)) and (any(has_weights) or not self.find(CONFIG))

    def lacks(self, what: str) -> LoadError:
        return LoadError(f"{self.name} {what}{self._obstacle}")

    def _resolve(self, revision: str) -> str:
        """The cache keeps a commit's files in a folder of that name, and offline it recalls the last one."""
        from huggingface_hub import errors, hf_hub_download

        failures: list[Exception] = []
        for file in _LANDMARKS:
            offline = any(
                isinstance(e, errors.LocalEntryNotFoundError) and not _is_plain_404(e) for e in failures[:1]
            )
            try:
                path = hf_hub_download(self.name, file, revision=revision, local_files_only=offline)
                return Path(path).parent.name
            except (errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError) as error:
                failures.append(error)
            except Exception as error:
                raise self._refusal(error, file, revision) from None
        raise self._refusal(failures[0], CONFIG, revision)

    def _find_local_gguf(self) -> None:
        if os.path.isfile(self.name):
            self._place, file = os.path.split(self.name)
            self._gguf_file = names.parts(file)[0]
        elif not os.path.exists(self.name):
            self._place, _, quantization = self.name.rpartition(":")
            self._gguf_file = self._one_of(names.in_folder(self._place), quantization)

    def _resolve_gguf(self, quantization: str, revision: str) -> str:
        """It downloads the first part, since that is where the tokenizer is."""
        from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download

        cached: list[str] = []
        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            # No pattern, since a snapshot need not be complete.
            folder = snapshot_download(
                self._place, revision=revision, local_files_only=True, allow_patterns=[]
            )
            cached = names.in_folder(folder)
        is_cached = bool(names.matching(cached, quantization))
        offline = is_cached and _is_commit(revision)
        try:
            files = cached if offline else HfApi().list_repo_files(self._place, revision=revision)
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            if not is_cached:
                raise self._refusal(error, "list of files", revision) from None
            files, offline = cached, True
        self._gguf_file = file = self._one_of(files, quantization)
        if file not in cached:
            print(f"downloading {file} of {self._place}", file=sys.stderr)
        try:
            path = hf_hub_download(self._place, file, revision=revision, local_files_only=offline)
        except Exception as error:
            raise self._refusal(error, file, revision) from None
        return Path(path).parents[file.count("/")].name

    def _one_of(self, files: list[str], quantization: str) -> str:
        match names.matching(files, quantization):
            case [file]:
                return file
            case []:
                others = ", ".join(names.quantizations(files)) or "none"
                raise LoadError(f"{self._place} has no GGUF file for {quantization}; it has: {others:.600}")
            case several:
                raise LoadError(
                    f"{self.name} fits several files, so write one after the colon: {several!a:.600}"
                )

    def _refusal(self, error: Exception, file: str, revision: str) -> LoadError:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                problem = _GATED
            case errors.RevisionNotFoundError():
                problem = f"has no revision {revision}"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                problem = "is neither a folder nor a model on the hub that you have access to"
            case errors.RemoteEntryNotFoundError():
                problem = f"has no {file}" + _FOR_GGUF * (file == CONFIG)
            case errors.LocalEntryNotFoundError():
                problem = (
                    f"is not a folder, and its {file} cannot be downloaded: "
                    f"check its name, the revision {revision}, and the connection to the hub"
                )
            case _:
                problem = f"is not a folder, and its {file} cannot be downloaded: {one_line(error)}"
        return LoadError(f"{self.name} {problem}")


def converted(content: object, shape: type[Shape], file: str) -> Shape:
    try:
        return msgspec.convert(content, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LoadError(f"{file} cannot be used: {one_line(error)}") from None


def one_line(error: BaseException) -> str:
    """All of a library's message, whose first line may end in the middle of a sentence."""
    text = " ".join(str(error)[:2000].split()).encode(errors="replace").decode()
    return text[:600] + " ..." * (len(text) > 600) or type(error).__name__


def _is_plain_404(error: Exception) -> bool:
    """A mirror may answer without the hub's headers, which the client takes for a lost connection."""
    from huggingface_hub.errors import HfHubHTTPError

    return type(cause := error.__cause__) is HfHubHTTPError and cause.response.status_code == 404


def _is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None
