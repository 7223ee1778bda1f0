"""Resolves model names to the models in ECHOSWEEP_MODELS and the bundled starter model."""

import asyncio
import hashlib
import os
import re
import time
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from models.atomic_file import write_atomically
from models.errors import InputError, ModelError
from models.js3c.serialisation.manifest import (
    MANIFEST_FILENAME,
    STARTER_DIRECTORY,
    Manifest,
    read_manifest,
)
from workers.errors import InvalidOptionError, NotFoundError, UnavailableError
from workers.logs import log_warning
from workers.storage.object_store import ObjectStore

BUNDLED_MODEL_NAME = "starter"
# A name is a single path component, and is valid in an HTTP header.
MODEL_NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9._+-]{0,99}"
MODEL_SPEC_PATTERN = rf"^{MODEL_NAME_PATTERN}(@[0-9a-f]{{1,64}})?$"
_MANIFEST_CACHE_TTL_S = 5
_MANIFEST_READ_TIMEOUT_S = 20
_MANIFEST_REFRESH_TIMEOUT_S = 1  # applies when a cached manifest is available as a fallback

_parse_manifest = lru_cache(maxsize=64)(Manifest.from_json)


@dataclass(frozen=True)
class ServedModel:
    name: str
    manifest: Manifest
    directory: Path  # for a remote model, populated by `ModelRegistry.download_model`
    is_remote: bool = False
    is_pinned: bool = field(default=False, compare=False)  # the request specified the digest

    @property
    def digest(self) -> str:
        return self.manifest.digest


class ModelRegistry:
    """The models under `location`, which is a directory or an S3 URL, and the starter."""

    def __init__(self, location: str | None, default_spec: str = BUNDLED_MODEL_NAME) -> None:
        self.default_spec = default_spec
        self._store = ObjectStore(location) if location and "://" in location else None
        self._directory = Path(location).expanduser() if location and not self._store else None
        if self._directory and not self._directory.is_dir():
            raise ModelError(
                f"ECHOSWEEP_MODELS={location} is not a directory: set it to a directory of "
                "exported models"
            )
        # Maps a model name to the time of the last read and the manifest's content.
        self._manifest_cache: dict[str, tuple[float, bytes | None]] = {}

    async def get_model(self, spec: str | None) -> ServedModel:
        """Return the model for `name` or `name@digest`, or the default if `spec` is None."""
        spec = spec or self.default_spec
        if not re.fullmatch(MODEL_SPEC_PATTERN, spec):
            raise InvalidOptionError(f"model {spec[:120]!r} is not of the form name or name@digest")
        name, _, digest = spec.partition("@")
        model = await self._read_model(name, bypass_cache=False)
        if model and digest not in ("", model.digest):
            model = await self._read_model(name, bypass_cache=True)
        if model is None:
            available_names = ", ".join(model.name for model in await self.list_models())
            raise NotFoundError(f"there is no model {name!r}: choose from {available_names}")
        if digest not in ("", model.digest):
            raise NotFoundError(
                f"model {name!r} has digest {model.digest}, not {digest}: "
                "request that digest, or omit the digest"
            )
        return replace(model, is_pinned=bool(digest))

    async def list_models(self) -> list[ServedModel]:
        """List the models by name. A model with an invalid manifest is logged and skipped."""
        names = {BUNDLED_MODEL_NAME}
        if self._store:
            suffix = f"/{MANIFEST_FILENAME}"
            keys = await self._store.list_objects("")
            names |= {key.removesuffix(suffix) for key in keys if key.endswith(suffix)}
        elif self._directory:
            names |= {path.parent.name for path in self._directory.glob(f"*/{MANIFEST_FILENAME}")}
        models = []
        for name in sorted(name for name in names if re.fullmatch(MODEL_NAME_PATTERN, name)):
            try:
                models.append(await self._read_model(name, bypass_cache=False))
            except ModelError as error:
                log_warning("model skipped", model=name, error=error)
        return [model for model in models if model]

    async def download_model(self, model: ServedModel) -> None:
        """Populate `model.directory` if necessary. The manifest is written last, as a marker."""
        manifest_path = model.directory / MANIFEST_FILENAME
        if not (self._store and model.is_remote) or manifest_path.exists():
            return
        for filename, checksum in model.manifest.files.items():
            if not re.fullmatch(MODEL_NAME_PATTERN, filename):
                raise ModelError(
                    f"model {model.name!r} lists the file {filename[:120]!r}, which is outside "
                    "its directory: export the model again"
                )
            with write_atomically(model.directory / filename) as partial_path:
                path = await self._store.fetch_file(f"{model.name}/{filename}", partial_path)
                if not path or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
                    raise UnavailableError(
                        f"{filename} of model {model.name!r} is missing or does not match the "
                        f"checksum in {MANIFEST_FILENAME}: retry after its upload has finished"
                    )
        with write_atomically(manifest_path) as partial_path:
            partial_path.write_text(model.manifest.to_json())

    async def _read_model(self, name: str, bypass_cache: bool) -> ServedModel | None:
        if self._directory and (path := self._directory / name / MANIFEST_FILENAME).is_file():
            return ServedModel(name, _parse_manifest(path.read_bytes()), path.parent)
        if self._store and (
            content := await self._read_remote_manifest(self._store, name, bypass_cache)
        ):
            manifest = _parse_manifest(content)
            cache_directory = user_cache_path("echosweep") / "heads" / manifest.digest
            return ServedModel(name, manifest, cache_directory, is_remote=True)
        return _load_starter_model() if name == BUNDLED_MODEL_NAME else None

    async def _read_remote_manifest(
        self, store: ObjectStore, name: str, bypass_cache: bool
    ) -> bytes | None:
        read_time, content = self._manifest_cache.get(name, (None, None))
        must_read = bypass_cache or read_time is None
        if not must_read:
            if time.monotonic() - (read_time or 0) <= _MANIFEST_CACHE_TTL_S:
                return content
            # Only this request refreshes the entry, so a slow store does not block the others.
            self._manifest_cache[name] = time.monotonic(), content
        timeout_s = _MANIFEST_READ_TIMEOUT_S if must_read else _MANIFEST_REFRESH_TIMEOUT_S
        try:
            async with asyncio.timeout(timeout_s):
                content = await store.read_object(f"{name}/{MANIFEST_FILENAME}")
        except (UnavailableError, TimeoutError):
            if must_read:
                raise UnavailableError("ECHOSWEEP_MODELS is unreachable: retry shortly") from None
        self._manifest_cache.pop(name, None)
        if content or name == BUNDLED_MODEL_NAME:  # caching unknown names would be unbounded
            self._manifest_cache[name] = time.monotonic(), content
        return content


@lru_cache
def _load_starter_model() -> ServedModel:
    return ServedModel(BUNDLED_MODEL_NAME, read_manifest(STARTER_DIRECTORY), STARTER_DIRECTORY)


def resolve_model(spec: str | None) -> ServedModel:
    """Resolve a command-line `spec`: the path of a model, or a name as the server resolves it."""
    default_spec = os.environ.get("ECHOSWEEP_DEFAULT_MODEL") or BUNDLED_MODEL_NAME
    if spec and (os.sep in spec or (Path(spec) / MANIFEST_FILENAME).is_file()):
        return ServedModel(Path(spec).resolve().name, read_manifest(Path(spec)), Path(spec))

    async def fetch_model() -> ServedModel:
        registry = ModelRegistry(os.environ.get("ECHOSWEEP_MODELS"), default_spec)
        model = await registry.get_model(spec)
        await registry.download_model(model)
        return model

    try:
        return asyncio.run(fetch_model())
    except (InputError, NotFoundError):
        if spec and Path(spec).exists():
            read_manifest(Path(spec))  # raises an error that explains how to export a model
        raise
