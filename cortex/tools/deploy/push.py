"""Checks a project and uploads it to S3, for `cortex push`.

Each object is named after its content and never changes, so deploying an older URL rolls back.

    projects/<digest>.zip            the project, without its models
    models/<digest>/                 a local model, in the versions that the spec serves
    files/<sha256>                   the key of a model's file that has this content
    apis/<name>/<digest>/spec.json   written last, so that a spec that exists is complete
    apis/<name>/metadata/            the default metadata_root, which the servers write to
    apis/<name>/metadata/used/<digest>  written when it is used, so that `cortex prune` keeps it
"""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from cortex.config.options import LoadOptions
from cortex.config.target import locate
from cortex.core.project import export_dotenv
from cortex.lib.errors import NotInStorage, ObjectChanged, StartError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import ALWAYS_ALLOWED_BYTES
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.download import progress_bar
from cortex.lib.storage.expiry import DAY, use_marker
from cortex.lib.storage.local import LocalStorage, link_or_copy, translate_os_errors
from cortex.lib.storage.s3 import S3Storage
from cortex.lib.storage.stores import Entry
from cortex.lib.wording import format_size
from cortex.tools.deploy.apis import read_apis
from cortex.tools.deploy.package import (
    FileSet,
    Package,
    digest_of,
    is_executable,
    make_package,
    zip_member,
)
from cortex.tools.deploy.stored_spec import project_url, stored_spec

_THREADS = 4
_MIN_INDEXED_BYTES = 64 * 1024  # A smaller file is quicker to send again than to look up.
# These would make `cortex check` load something other than the copy.
_VARIABLES_NOT_INHERITED = (
    "CORTEX_API_NAME",
    "CORTEX_PROJECT_DIR",
    "CORTEX_MODEL_DIR",
    "CORTEX_PYTHON_PATH",
)


def push_project(options: LoadOptions, root: str, *, checks: bool) -> str:
    """Upload a target below the s3:// prefix `root`, and return its spec's URL."""
    cache = DownloadCache(options.cache_dir)
    target = locate(options.target, cache, options.variables)
    apis = read_apis(target, options.api, options.variables)
    export_dotenv(Path(target.folder, ".env"), os.environ)  # It may have the keys to storage.
    package = make_package(target, apis, cache, with_remote_models=False)

    # This comes before the slow check, so that a wrong bucket or spec is reported at once.
    s3, spec = S3Storage(), stored_spec(package, root)
    url = f"{root}/apis/{package.name}/{digest_of(spec.data)}/spec{spec.suffix}"
    pushed = _find(s3, url)
    if checks:
        _check(package, options)

    for warning in spec.warnings:
        logger.warning("%s", warning)
    if any(api.spec.predictor.code for api in apis):
        _upload_project(s3, package.project, project_url(root, package))
    for source, files in package.models.items():
        _upload_model(s3, root, source, files)
    if pushed:
        logger.info("the spec is there already")
        if (marker := use_marker(url)) and pushed.modified < time.time() - DAY:
            s3.write(marker, b"")  # or `cortex prune` could take it for an old one
    else:
        s3.write(url, spec.data)
    return url


def _check(package: Package, options: LoadOptions) -> None:
    """Run `cortex check` on a copy of just what will be sent, to catch a missing file."""

    def link(files: FileSet, folder: Path) -> None:
        for entry in files.entries:
            link_or_copy(Path(entry.url), folder / entry.name)

    variables = {k: v for k, v in options.variables.items() if k not in _VARIABLES_NOT_INHERITED}
    export_dotenv(Path(package.target.folder, ".env"), variables)
    flags = [f"--cache-dir={options.cache_dir}"]
    if options.install:
        flags.append("--install")
    if options.allow_pickle:
        flags.append("--allow-pickle")
    with translate_os_errors(options.cache_dir):
        options.cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="push-", dir=options.cache_dir) as folder:
            spec = stored_spec(package).write_into(package.write(Path(folder), link))
            called = {name for api in package.apis for name in api.spec.calls}  # with their callers
            for name in (api.spec.name for api in package.apis if api.spec.name not in called):
                logger.info("checking %s", name)
                command = [sys.executable, "-m", "cortex", "check", str(spec), f"--api={name}"]
                if subprocess.call([*command, *flags], cwd=folder, env=variables, stdout=2):
                    raise StartError(
                        f"{name} has not passed, and nothing was uploaded. The check sees only the "
                        "files that are sent, with local models outside the project; "
                        "--no-check goes without it"
                    )


def _find(s3: S3Storage, url: str) -> Entry | None:
    """Return an object, if it exists. A listing tells that apart from a denial; HEAD may not."""
    return next((entry for entry in s3.starting_with(url) if entry.url == url), None)


def _upload_project(s3: S3Storage, project: FileSet, url: str) -> None:
    if _find(s3, url):
        logger.info("the project is there already")
        return
    # A large project is not compressed, or a server might refuse it as a zip bomb.
    is_large = sum(entry.size for entry in project.entries) > ALWAYS_ALLOWED_BYTES
    with translate_os_errors(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as temporary:
        with zipfile.ZipFile(path := Path(temporary.name), "w") as archive:
            for entry in project.entries:
                member = zip_member(entry.name, is_executable(entry))
                member.compress_type = zipfile.ZIP_STORED if is_large else zipfile.ZIP_DEFLATED
                member.file_size = entry.size
                with archive.open(member, "w") as file:
                    file.writelines(LocalStorage().read(entry, 0, entry.size))
        with _progress("the project", len(project.entries), path.stat().st_size) as advance:
            s3.upload(url, path, advance)


def _upload_model(s3: S3Storage, root: str, source: str, model: FileSet) -> None:
    """Upload a model's missing files. One that an earlier push has is copied within S3."""
    folder = f"{root}/models/{model.digest}"
    index_urls = {
        entry: f"{root}/files/{sha256}"
        for entry, sha256 in zip(model.entries, model.hashes, strict=True)
        if entry.size >= _MIN_INDEXED_BYTES
    }

    def copy(entry: Entry) -> bool:
        if entry in index_urls and (key := s3.fetch(index_urls[entry])):
            earlier = urls.join(root, key.decode(errors="replace"))
            with suppress(NotInStorage):
                if s3.stat(earlier).size == entry.size:
                    s3.copy(earlier, f"{folder}/{entry.name}")
                    return True
        return False

    def upload(advance: Callable[[int], None], entry: Entry) -> None:
        def check_and_advance(count: int) -> None:
            # Raising here cancels the upload, before its key has any content.
            if LocalStorage().stat(entry.url).tag != entry.tag:
                raise ObjectChanged(f"{entry.url} has changed during the push; push again")
            advance(count)

        with translate_os_errors(entry.url):
            s3.upload(f"{folder}/{entry.name}", Path(entry.url), check_and_advance)
        if entry in index_urls:
            s3.write(index_urls[entry], f"models/{model.digest}/{entry.name}".encode())

    sizes = {entry.name: entry.size for entry in s3.walk(folder)}
    if not (missing := [entry for entry in model.entries if sizes.get(entry.name) != entry.size]):
        logger.info("%s is there already", source)
        return
    pool = ThreadPoolExecutor(_THREADS)
    try:
        copied = list(pool.map(copy, missing))
        if any(copied):
            logger.info("%s: unchanged files copied within S3: %d", source, sum(copied))
        new = [entry for entry, is_copied in zip(missing, copied, strict=True) if not is_copied]
        with _progress(source, len(new), sum(entry.size for entry in new)) as advance:
            list(pool.map(partial(upload, advance), new))
    finally:
        pool.shutdown(cancel_futures=True)


def _progress(what: str, files: int, size: int) -> AbstractContextManager[Callable[[int], None]]:
    if files:
        logger.info("uploading %s (files: %d, %s)", what, files, format_size(size))
    return progress_bar(size)
