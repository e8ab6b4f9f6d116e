"""Chooses the files that a target's APIs need on another machine: the project, and its models."""

import hashlib
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from pathspec import GitIgnoreSpec

from cortex.config.predictor_spec import ModelSpec
from cortex.config.spec import ApiSpec
from cortex.config.target import Target
from cortex.jobs.state.records import OWNER_FILE
from cortex.lib.errors import ModelError, SpecError, StorageError
from cortex.lib.examples import CAPTURE_FILE_SUFFIX
from cortex.lib.ignore_file import IGNORE_FILE, read_ignore_file
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import Artifact, DownloadCache
from cortex.lib.storage.local import LocalStorage, sha256_of, translate_os_errors
from cortex.lib.storage.stores import MAX_FILES, Entry, is_junk_file
from cortex.lib.wording import listing, quote
from cortex.models.policy import select
from cortex.models.project_digest import PYTHON_ENVIRONMENT
from cortex.tools.deploy.apis import TargetApi, list_versions, model_sources

CONTEXT_MARKER = ".cortex-context"  # marks a folder that `cortex image` wrote

_MAX_SEARCHED_BYTES = 1024**2
_NEVER_SENT = re.compile(rf"(?s)\..*|__pycache__|.*\.py[co]|.+{CAPTURE_FILE_SUFFIX}")
# A folder that holds one of these is a job's output, a Python environment or a build context.
_FOLDER_MARKERS = (OWNER_FILE, *PYTHON_ENVIRONMENT, CONTEXT_MARKER)
# A private key in PEM, also inside JSON; an AWS secret key; a Hugging Face token.
_SECRET = re.compile(
    rb"PRIVATE KEY-----(\s|\\[nr]){0,100}[A-Za-z0-9+/]{40}"
    rb"|(?i:secret_?access_?key)[\s\"':=]{1,10}[A-Za-z0-9+/]{40}"
    rb"|\bhf_[A-Za-z]{34}\b"
)


class FileSet:
    """Holds files that are stored together, under a digest of their names and contents."""

    def __init__(self, entries: Sequence[Entry], main_file: str = "") -> None:
        self.entries = entries
        self.main_file = main_file  # the file that the spec names, if it does not name a folder
        self.hashes = [x.tag if urls.is_remote(x.url) else sha256_of(x) for x in entries]
        listed = [(x.name, is_executable(x), h) for x, h in zip(entries, self.hashes, strict=True)]
        self.digest = digest_of(ascii(listed).encode())


class Package(Struct, frozen=True):
    """Holds what `cortex push` uploads, and what `cortex image` puts into an image."""

    target: Target
    apis: Sequence[TargetApi]
    project: FileSet
    models: Mapping[str, FileSet]  # by their paths in the specs

    @property
    def name(self) -> str:
        return "all" if self.has_several else self.apis[0].spec.name

    @property
    def has_several(self) -> bool:
        """Tell whether it is for several APIs, not counting those that one chosen API calls."""
        return sum(api.is_chosen for api in self.apis) > 1

    def write(self, folder: Path, copy: Callable[[FileSet, Path], None]) -> Path:
        """Use `copy` to fill `project/` and `models/<digest>/` in a folder. Return `project/`."""
        places = {folder / "models" / model.digest: model for model in self.models.values()}
        for place, files in {folder / "project": self.project, **places}.items():
            place.mkdir(parents=True)
            copy(files, place)
        return folder / "project"


def make_package(
    target: Target, apis: Sequence[TargetApi], cache: DownloadCache, *, with_remote_models: bool
) -> Package:
    """List and hash the files to send. Raises StartError, also if one seems to hold a secret."""
    specs = [api.spec for api in apis]
    is_remote = urls.is_remote(target.folder) and any(spec.predictor.code for spec in specs)
    if is_remote or any(api.selection.entry.project_key for api in apis):
        raise SpecError(f"{target.document.source} is a stored spec; give the project's folder")
    versions: dict[str, list[Artifact]] = {}
    for spec in specs:
        for url, model in model_sources(spec):
            if with_remote_models or not urls.is_remote(url):
                versions.setdefault(url, []).extend(_served_versions(spec, url, model, cache))
    project = _project_files(target.folder, specs, versions)
    models = {url: _model_files(url, x, target.folder, project) for url, x in versions.items()}
    return Package(target, apis, FileSet(project), models)


def digest_of(data: bytes) -> str:
    """Return the hash under which some content is stored."""
    return hashlib.sha256(data).hexdigest()[:32]


def is_executable(entry: Entry) -> bool:
    """Return whether a file is local and may be run."""
    return not urls.is_remote(entry.url) and os.access(entry.url, os.X_OK)


def zip_member(name: str, executable: bool) -> zipfile.ZipInfo:
    """Return a zip header with a fixed date, so that the same files give the same archive."""
    member = zipfile.ZipInfo(name)
    member.external_attr = (0o100755 if executable else 0o100644) << 16
    return member


def _served_versions(
    spec: ApiSpec, url: str, model: ModelSpec | None, cache: DownloadCache
) -> Iterator[Artifact]:
    """Yield the files of each version at `url` that the API would serve now."""
    assert spec.predictor.models is not None
    choice = (model or spec.predictor.models).choice
    for name, listed in list_versions(spec, url, model, cache).items():
        # A predictor that is a module of functions may get the whole folder in its `init`.
        served = listed if spec.loading.module_functions else select(choice, listed)
        if model and not served:
            raise ModelError(f"{urls.shown(url)} has none of the versions of {quote(name)}")
        yield from (revision.artifact for revision in served)


def _model_files(
    url: str, versions: Sequence[Artifact], project_folder: str, project: Sequence[Entry]
) -> FileSet:
    """Return the files of a model's versions, named relative to the model's path `url`."""
    files: dict[str, Entry] = {}
    for version in versions:
        if version.entries[0].url == url:
            return FileSet(version.entries, main_file=version.entries[0].name)
        folder = version.url.removeprefix(url.rstrip("/")).strip("/")
        for entry in version.entries:
            name = f"{folder}/{entry.name}".lstrip("/")
            files[name] = replace(entry, name=name)
    if url == project_folder and project:  # What the project leaves out must not go as a model.
        files = {entry.name: entry for entry in project if entry.name in files}
    elif not urls.is_remote(url) and (secrets := [x for x in files if _holds_secret(files[x])]):
        raise SpecError(
            f"these files of the model {url} seem to hold secrets: {listing(secrets)}; "
            "move them out of its folder"
        )
    return FileSet([files[name] for name in sorted(files)])


def _project_files(
    folder: str, specs: Sequence[ApiSpec], models: Mapping[str, list[Artifact]]
) -> list[Entry]:
    """Return the project's files, without its models and without what its servers write."""
    code = [Path(folder, spec.predictor.code.path) for spec in specs if spec.predictor.code]
    if not code and not specs[0].home:  # With no code, a project may still have examples.
        return []
    excluded = [url for url in models if not any(path.is_relative_to(url) for path in code)]
    excluded += [x.url for url in excluded for version in models[url] for x in version.entries]
    for spec in specs:
        outputs = (spec.jobs.state, spec.metadata_root, spec.capture.to if spec.capture else None)
        excluded += filter(None, outputs)

    ignored = read_ignore_file(Path(folder))
    with translate_os_errors(folder):
        files = list(islice(_walk(Path(folder), excluded, ignored), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise StorageError(f"{folder} holds over {MAX_FILES:,} files; name some in {IGNORE_FILE}")
    # A file that .cortexignore names as !NAME is sent even if it seems to hold a secret.
    undecided = (file for file in files if ignored.check_file(file.name).include is None)
    if secrets := [file.name for file in undecided if _holds_secret(file)]:
        raise SpecError(
            f"these files of {folder} seem to hold secrets: {listing(secrets)}; give those to the "
            f"container from a Secret, and name each file in {IGNORE_FILE}: as NAME to leave it "
            "here, or as !NAME to send it"
        )
    for path in code:
        if path.exists() and not any(Path(file.url).is_relative_to(path) for file in files):
            raise SpecError(f"{path} would be left out; rename it, or take it off {IGNORE_FILE}")
    if code and os.path.isfile(urls.join(folder, ".env")):
        logger.warning(".env stays here; give its variables to the container, as from a Secret")
    return files


def _walk(top: Path, excluded: Collection[str], ignored: GitIgnoreSpec) -> Iterator[Entry]:
    """Yield the files below `top` that may be sent. Links are followed, but not in a loop."""
    real_top, real_excluded = os.path.realpath(top), set(map(os.path.realpath, excluded))

    def below(folder: Path, ancestors: set[str]) -> Iterator[Entry]:
        for path in sorted(folder.iterdir()):
            name, is_folder = path.relative_to(top).as_posix(), path.is_dir()
            if is_junk_file(name) or ignored.match_file(f"{name}/" if is_folder else name):
                continue
            real = os.path.realpath(path)
            if _NEVER_SENT.fullmatch(path.name) or real in real_excluded:
                continue
            if path.is_symlink() and not _may_follow(name, real, real_top):
                continue
            if is_folder:
                if real not in ancestors and not any((path / x).exists() for x in _FOLDER_MARKERS):
                    yield from below(path, ancestors | {real})
            elif path.is_file():
                if not name.isprintable() or "\\" in name:
                    raise StorageError(f"{name!a} cannot be a name in an archive; rename it")
                found = LocalStorage().stat(str(path))
                yield Entry(
                    urls.safe_relative_path(name, str(top)), found.url, found.size, found.tag
                )

    return below(top, {real_top})


def _may_follow(name: str, target: str, top: str) -> bool:
    """Return whether a link leads to something that could be sent under its own name."""
    inside = Path(os.path.relpath(target, os.path.commonpath([target, top])))
    if not os.path.exists(target):
        logger.warning("%s is left out: it is a link to nothing", name)
    elif any(map(_NEVER_SENT.fullmatch, inside.parts)):
        logger.warning("%s is left out: it is a link to %s, which is never sent", name, target)
    else:
        return True
    return False


def _holds_secret(file: Entry) -> bool:
    """Return whether a local file's name or content shows that it has a key or a password."""
    if file.name.lower().endswith(".env"):
        return True
    if file.size > _MAX_SEARCHED_BYTES:
        return False
    with translate_os_errors(file.url):
        return bool(_SECRET.search(Path(file.url).read_bytes()))
