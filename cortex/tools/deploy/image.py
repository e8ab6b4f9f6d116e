"""Writes a project's build context and builds its container image, for `cortex image`."""

import base64
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

from msgspec import Struct

from cortex import version
from cortex.config.options import LoadOptions
from cortex.config.target import locate
from cortex.core.dependencies import named_files, server_needs, tidy_script
from cortex.lib.errors import StartError, StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.download import download
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import Stores
from cortex.tools.deploy.apis import (
    huggingface_extras,
    list_versions,
    model_sources,
    read_apis,
    runtime_of,
    runtimes_by_content,
)
from cortex.tools.deploy.cluster_keys import read_cluster_keys
from cortex.tools.deploy.package import (
    CONTEXT_MARKER,
    FileSet,
    Package,
    is_executable,
    make_package,
    zip_member,
)
from cortex.tools.deploy.stored_spec import stored_spec

_NEWEST_PYTHON = (3, 13)  # as in pyproject.toml, whose upper bound some installers ignore
# OCI's own image format has no place for a health check, hence --format=docker.
_BUILD_COMMANDS = {
    "docker": ["docker", "build"],
    "podman": ["podman", "build", "--format=docker"],
    "buildah": ["buildah", "build", "--format=docker", "--layers"],
}
# LightGBM's wheel needs the system's OpenMP library, which a slim image lacks.
_INSTALL_OPENMP = (
    "RUN python -c 'import lightgbm' 2>/dev/null || { apt-get update"
    " && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*; }"
)
_WHEEL_FILE = "Wheel-Version: 1.0\nGenerator: cortex\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_ON_ONNX_RUNTIME = ("onnx", "huggingface")


class ImageOptions(Struct, frozen=True):
    """Holds the flags of `cortex image`, whose help describes them."""

    output: Path
    tag: str | None
    base: str | None
    variant: str | None
    extras: tuple[str, ...]
    bake_model: bool
    builder: str | None
    no_build: bool


def make_image(load: LoadOptions, options: ImageOptions) -> str:
    """Return the image's tag, or the context's folder if none was built. Raises StartError."""
    cache, folder = DownloadCache(load.cache_dir), options.output
    target = locate(load.target, cache, load.variables)
    apis = read_apis(target, load.api, load.variables)
    package = make_package(target, apis, cache, with_remote_models=options.bake_model)
    variants, extras = _variants_and_extras(package, cache)
    variants = [options.variant] if options.variant else variants
    base = options.base or "python:{}.{}-slim".format(*min(sys.version_info[:2], _NEWEST_PYTHON))
    spec = stored_spec(package)
    for warning in spec.warnings:
        logger.warning("%s", warning)

    with translate_os_errors(folder):
        _clear_context(folder)
        spec_path = spec.write_into(package.write(folder, partial(_copy, cache.stores)))
        lines = [
            f"{_runtime_stages(base, _write_wheel(folder), variants)}FROM {variants[-1]}",
            "USER 0",
            "WORKDIR /app/project",
            *_project_steps(package, folder, {*extras, *options.extras}),
            "USER 65532:65532",
            f"ENV CORTEX_API_SPEC=/app/{spec_path.relative_to(folder)}",
        ]
        if len(apis) > 1 and not package.has_several:
            lines.append(f"ENV CORTEX_API_NAME={package.name}")
        if not target.is_written and not any(api.spec.predictor.code for api in package.apis):
            lines.append("ENV SM_MODEL_DIR=/opt/ml/model")  # SageMaker's model replaces a bare one
        (folder / "Dockerfile").write_text("\n".join(lines) + "\n")
        for path in folder.rglob("*"):  # Whatever the umask, the image's user must read them.
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    logger.info("the build context is in %s, for %s", folder, " and ".join(variants))

    name = urls.basename(target.folder) if package.has_several else package.name
    default_tag = "-".join(re.findall("[a-z0-9]+", name.lower())) or "api"
    return _build(options, options.tag or default_tag)


def _build(options: ImageOptions, tag: str) -> str:
    """Build the image and return its tag, or else log how to build it and return the folder."""
    builder = options.builder or (None if options.no_build else _find_builder())
    command = [*_BUILD_COMMANDS[builder or "docker"], f"--tag={tag}", str(options.output)]
    if options.no_build or not builder:
        reason = "" if options.no_build else "there is no docker, podman or buildah that works; "
        logger.info("%sto build it, run: %s", reason, shlex.join(command))
        return str(options.output)
    if not shutil.which(builder):
        raise StartError(f"{builder} is not on PATH; the build context is in {options.output}")
    logger.info("building %s with %s", tag, builder)
    if status := subprocess.call(command, stdout=2):
        raise StartError(f"{builder} failed with status {status}; its output is above")
    return tag


def _find_builder() -> str | None:
    """Return the first builder that works. Docker's client is often installed with no engine."""
    for name in filter(shutil.which, _BUILD_COMMANDS):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run([name, "info"], capture_output=True, timeout=20, check=True)
            return name
        logger.info("`%s info` fails, so %s is passed over", name, name)
    return None


def _variants_and_extras(package: Package, cache: DownloadCache) -> tuple[list[str], set[str]]:
    """Return the stages of our Dockerfile that the APIs need, and the extras on top of those.

    A Python predictor gets ONNX Runtime too: the core install has it, so a project may not list it.
    """
    variants, extras = set(), set()
    for api in package.apis:
        predictor, runtime = api.spec.predictor, runtime_of(api.spec, cache)
        if runtime.name != "tensorflow":
            has_gpu = (
                runtime.name in _ON_ONNX_RUNTIME and read_cluster_keys(api.selection).compute.gpu
            )
            variants.add("onnx-gpu" if has_gpu else "onnx-cpu")
        elif not predictor.tf_serving:
            variants.add("tensorflow")
        sources = model_sources(api.spec)
        extras |= (for_hub := huggingface_extras(api.spec, cache))
        schemes = ("gs", "az") if for_hub else ("gs", "az", "hf")
        if any(urls.scheme(x) in schemes for x, _ in sources if x not in package.models):
            extras.add("fsspec")
        if runtime.name not in ("python", "tensorflow"):  # TensorFlow has a stage of its own.
            extras |= runtime.extras(())
        extras.update(*(x.extras(()) for x in runtimes_by_content(api.spec, cache)))
        if predictor.code and predictor.code.protobuf_path:
            extras.add("protoc")
        if predictor.convention and predictor.convention.extra:
            extras.add(predictor.convention.extra)
        if runtime.is_pickle and not predictor.code:
            logger.warning(
                "%s is a pickle: run the image with CORTEX_ALLOW_PICKLE=true", api.spec.name
            )
            listed = list_versions(api.spec, *sources[0], cache).values()
            extras.update(*(runtime.extras(revisions[-1].names) for revisions in listed))
    if "onnx-gpu" in variants:
        variants.discard("onnx-cpu")
    return sorted(variants) or ["onnx-cpu"], extras


def _clear_context(folder: Path) -> None:
    """Empty the folder of an earlier build context. Any other folder with files is refused."""
    folder.mkdir(0o700, parents=True, exist_ok=True)  # The files in it are made readable by all.
    if any(folder.iterdir()) and not (folder / CONTEXT_MARKER).is_file():
        raise StorageError(f"{folder} holds files that `cortex image` did not write; name another")
    (folder / CONTEXT_MARKER).write_text("`cortex image` replaces everything in this folder.\n")
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != CONTEXT_MARKER:
            path.unlink()
    (folder / ".gitignore").write_text("*\n")


def _copy(stores: Stores, files: FileSet, folder: Path) -> None:
    if files.entries:
        source = files.entries[0].url
        download(stores.of(source), files.entries, folder, urls.shown(source))
    for entry in filter(is_executable, files.entries):
        (folder / entry.name).chmod(0o755)


def _runtime_stages(base: str, wheel: str, variants: Sequence[str]) -> str:
    """Return only the needed stages of our Dockerfile, as some builders run every stage.

    Each variant is built on top of the one before it.
    """
    _, *stages = re.split(r"(?m)^(?=FROM )", Path(__file__).with_name("Dockerfile").read_text())
    by_name = {stage.split()[3]: stage.rstrip() + "\n\n" for stage in stages}
    text = f"ARG BASE={base}\n\n"
    text += by_name["build"].replace("ARG SOURCE=.", f"ARG SOURCE={wheel}") + by_name["base"]
    for below, variant in zip(["base", *variants], variants, strict=False):
        text += by_name[variant].replace("FROM base", f"FROM {below}")
    return text


def _project_steps(package: Package, folder: Path, extras: Collection[str]) -> Iterator[str]:
    """Yield the Dockerfile's steps that add the project, and write the files that they need.

    What changes least comes first, so that a change of code installs nothing again.
    """

    def run(*words: str) -> str:  # with no shell, so that a file's name stays a name
        return "RUN " + json.dumps(["env", "PIP_CONSTRAINT=/app/packages/server-needs.txt", *words])

    def existing(names: Iterable[str]) -> list[str]:
        return sorted({name for name in names if (project / name).is_file()})

    project, packages = folder / "project", folder / "packages"
    declared = [code.dependencies for api in package.apis if (code := api.spec.predictor.code)]
    scripts = existing(files.shell for files in declared)
    pip_files = existing(files.pip for files in declared)
    for name in existing(files.conda for files in declared):
        logger.warning("%s is not installed; put those packages in the --base image", name)
    packages.mkdir()
    (packages / "server-needs.txt").write_text(server_needs(None) + "\n")
    yield "COPY packages /app/packages"
    if requirements := _requirements_of(extras):
        (packages / "extras.txt").write_text("\n".join(requirements) + "\n")
        yield run("pip", "install", "-r", "/app/packages/extras.txt")
    if "lightgbm" in extras:
        yield _INSTALL_OPENMP
    # A script, or a requirements file that names other files, needs the project to be there.
    install_needs_project = bool(scripts) or any(
        len(list(named_files(project / name, project))) > 1 for name in pip_files
    )
    if install_needs_project:
        yield "COPY project /app/project"
    for name in scripts:
        (project / name).write_bytes(tidy_script((project / name).read_bytes()))
        yield run("HOME=/root", "bash", "-e", f"./{name}")
    for index, name in enumerate(pip_files):
        if install_needs_project:
            yield run("pip", "install", "-r", f"./{name}")
        else:
            shutil.copyfile(project / name, packages / f"requirements-{index}.txt")
            yield run("pip", "install", "-r", f"/app/packages/requirements-{index}.txt")
    if package.models:
        yield "COPY models /app/models"
    if not install_needs_project:
        yield "COPY project /app/project"


def _requirements_of(extras: Collection[str]) -> list[str]:
    """Return the extras' packages. `cortex-serve[extra]` would bring the CPU's ONNX Runtime too."""
    requirements = set()
    for line in metadata.requires("cortex-serve") or ():
        match = re.fullmatch(r"""(.+?) *(?:;| and) extra == ["'](\w+)["']""", line)
        if match and match[2] in extras:
            requirement = match[1]
            # A pickle needs the scikit-learn that wrote it, which is likely the one installed here.
            if requirement.startswith("scikit-learn"):
                with suppress(metadata.PackageNotFoundError):
                    requirement = f"scikit-learn=={metadata.version('scikit-learn')}"
            requirements.add(requirement)
    return sorted(requirements)


def _write_wheel(folder: Path) -> str:
    """Pack the running Cortex Serve as a wheel, and return the wheel's name.

    The same files give the same bytes, so a builder's cache stays valid.
    """
    installed, top = metadata.distribution("cortex-serve"), Path(version.__file__).parents[1]
    stem = f"cortex_serve-{installed.version}"
    files = {
        path.relative_to(top).as_posix(): path.read_bytes()
        for package in ("cortex", "cortex_internal")
        for path in sorted((top / package).rglob("[!.]*"))
        if path.is_file() and path.suffix != ".pyc"
    }
    info = {
        "METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO"),
        "entry_points.txt": installed.read_text("entry_points.txt"),
        "WHEEL": _WHEEL_FILE,
    }
    files |= {f"{stem}.dist-info/{name}": str(text).encode() for name, text in info.items()}
    record, lines = f"{stem}.dist-info/RECORD", []
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        lines.append(f"{name},sha256={digest},{len(data)}\n")
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zip_member(name, name.endswith(".sh")), data, zipfile.ZIP_DEFLATED)
    return path.name
