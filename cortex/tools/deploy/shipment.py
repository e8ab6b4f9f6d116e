"""What has to travel for a target's APIs to run elsewhere: the project, and the models."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import ModelSpec
from cortex.config.spec import ApiSpec
from cortex.config.target import Target
from cortex.lib.errors import ModelError, SpecError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import LocalStorage
from cortex.lib.wording import listing, quote
from cortex.models.policy import select
from cortex.models.version import Revision
from cortex.tools.deploy.apis import WrittenApi, list_versions, model_sources
from cortex.tools.deploy.project_files import IGNORE_FILE, holds_a_secret, project_files

_DIGEST_LENGTH = 32


class Parcel(Struct, frozen=True):
    """Files that are stored together, under a name that their content gives."""

    files: tuple[Entry, ...]
    hashes: tuple[str, ...]  # of each local file's content
    digest: str
    inner: str = ""  # the file that the spec names, if it names no folder


class Shipment(Struct, frozen=True):
    target: Target
    apis: Sequence[WrittenApi]
    project: Parcel
    models: Mapping[str, Parcel]  # by their paths in the specs

    @property
    def name(self) -> str:
        first = self.apis[0].spec
        return first.name if len(self.apis) == 1 else "all"

    @property
    def has_code(self) -> bool:
        return any(api.spec.predictor.code for api in self.apis)


def gather(
    target: Target, apis: Sequence[WrittenApi], cache: DownloadCache, *, with_remote_models: bool
) -> Shipment:
    """Raises StartError."""
    specs = [api.spec for api in apis]
    is_remote = urls.is_remote(target.folder) and any(spec.predictor.code for spec in specs)
    if is_remote or any(api.selection.entry.project_key for api in apis):
        raise SpecError(f"{target.document.source} is a stored spec; give the project's folder")
    editions: dict[str, list[Revision]] = {}
    for spec in specs:
        for url, model in model_sources(spec):
            if with_remote_models or not urls.is_remote(url):
                editions.setdefault(url, []).extend(_served(spec, url, model, cache))
    files = _project(target, specs, editions)
    models = {url: _model(url, found, target.folder, files) for url, found in editions.items()}
    return Shipment(target, apis, _parcel(files), models)


def _served(
    spec: ApiSpec, url: str, model: ModelSpec | None, cache: DownloadCache
) -> Iterable[Revision]:
    assert spec.predictor.models is not None
    for name, listed in list_versions(spec, url, model, cache).items():
        if spec.loading.module_functions:  # its `init` may get the whole folder
            yield from listed
        elif served := select((model or spec.predictor.models).choice, listed):
            yield from served
        elif model:
            raise ModelError(f"{urls.shown(url)} has none of the versions of {quote(name)}")


def _project(
    target: Target, specs: Sequence[ApiSpec], models: Mapping[str, list[Revision]]
) -> list[Entry]:
    """A bare model's has its examples."""
    codes = [spec.predictor.code for spec in specs if spec.predictor.code]
    if not codes and not specs[0].home:
        return []
    needed = [Path(target.folder, code.path) for code in codes]
    alone = [url for url in models if not any(x.is_relative_to(url) for x in needed)]
    weights = [x.url for url in alone for each in models[url] for x in each.artifact.entries]
    written = [x for spec in specs for x in (spec.jobs.state, spec.metadata_root)]
    written += [spec.capture.to for spec in specs if spec.capture]
    files = project_files(Path(target.folder), [*alone, *weights, *filter(None, written)])
    for path in needed:
        if path.exists() and not any(Path(each.url).is_relative_to(path) for each in files):
            raise SpecError(f"{path} would be left out; rename it, or take it off {IGNORE_FILE}")
    if codes and os.path.isfile(urls.join(target.folder, ".env")):
        logger.warning(".env stays here; give its variables to the container, as from a Secret")
    return files


def _model(url: str, editions: Sequence[Revision], home: str, project: Sequence[Entry]) -> Parcel:
    files: dict[str, Entry] = {}
    for edition in editions:
        bundle = edition.artifact
        if bundle.entries[0].url == url:
            return replace(_parcel(bundle.entries), inner=bundle.entries[0].name)
        folder = bundle.url.removeprefix(url.rstrip("/")).strip("/")
        for entry in bundle.entries:
            name = f"{folder}/{entry.name}".lstrip("/")
            files[name] = replace(entry, name=name)
    if url == home and project:  # so it holds all that a project keeps to itself
        files = {each.name: each for each in project if each.name in files}
    elif not urls.is_remote(url) and (secrets := [x for x in files if holds_a_secret(files[x])]):
        raise SpecError(
            f"these files of the model {url} seem to hold secrets: {listing(secrets)}; "
            "move them out of its folder"
        )
    return _parcel([files[name] for name in sorted(files)])


def _parcel(files: Sequence[Entry]) -> Parcel:
    hashes = tuple(each.tag if urls.is_remote(each.url) else _sha256(each) for each in files)
    listed = [(x.name, is_program(x), hashed) for x, hashed in zip(files, hashes, strict=True)]
    return Parcel(tuple(files), hashes, digest_of(ascii(listed).encode()))


def _sha256(entry: Entry) -> str:
    digest = hashlib.sha256()
    for chunk in LocalStorage().read(entry, 0, entry.size):
        digest.update(chunk)
    return digest.hexdigest()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def is_program(entry: Entry) -> bool:
    return not urls.is_remote(entry.url) and os.access(entry.url, os.X_OK)


def lay_out(shipment: Shipment, folder: Path, bring: Callable[[Parcel, Path], None]) -> None:
    """As `project/` and `models/`, of which `stored_spec.LAID_OUT` tells."""
    (folder / "project").mkdir(parents=True)
    bring(shipment.project, folder / "project")
    for digest, parcel in {each.digest: each for each in shipment.models.values()}.items():
        (folder / "models" / digest).mkdir(parents=True)
        bring(parcel, folder / "models" / digest)
