"""Chooses the runtime for each model version, loads the version with it, and builds the client."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import ApiSpec
from cortex.lib.client.clients import Client
from cortex.lib.client.files import MLMODEL, ModelFiles, reader_of
from cortex.lib.client.model import Model
from cortex.lib.client.runtimes import (
    DEFAULT_RUNTIME,
    RUNTIMES,
    Runtime,
    detect_by_content,
    detect_runtime,
    found_by_content,
    needs_content,
)
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.errors import PICKLE_WARNING, ModelError, SpecError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing, quote
from cortex.models.context import ModelLookup, Versions
from cortex.models.controller_pool import ControllerClient
from cortex.models.inference import LeasingSource, decide_batching
from cortex.models.policy import ApplyPlans
from cortex.models.version import ModelVersion, Revision

if TYPE_CHECKING:  # it imports gRPC
    from cortex.models.tf_serving import TfServingLoader

_PYTHON, _TENSORFLOW = RUNTIMES["python"], RUNTIMES["tensorflow"]


class ModelOptions(Struct, frozen=True):
    """Holds what the process, and not the API's configuration, decides about loading models."""

    cache: DownloadCache
    threads: int
    model_dir: Path | None
    state_dir: Path | None  # None: no verdict is read or kept
    connect: Callable[[ApplyPlans], ControllerClient] | None  # None: there is no supervisor
    allow_pickle: bool
    owns_tf_serving: bool
    is_thorough: bool = False  # nothing is left until its first use, as for `cortex check`
    is_job: bool = False
    is_called: bool = False  # only another API uses it, so a job does not give it the rows
    has_own_process: bool = False  # it is the only API in a server's worker


class ModelLoader:
    """Loads the versions of one API's models.

    `runtime` is the API's own: the configured type, or else what its versions' files show. It
    decides the predictor's class and client, so user code runs every version with it. With no code
    and no type, a version that it cannot run gets the runtime that its own files show. A pickle
    is the exception, since it may be only the first file of an upload: see `_find_pickled_models`.
    So is a booster: see `_is_chosen_by_content`.
    """

    def __init__(
        self,
        spec: ApiSpec,
        models: ModelsSpec,
        options: ModelOptions,
        registry: ModelLookup,
        controller: ControllerClient,
        serving: list[Revision],
        code: Callable[[], Mapping[str, Any]],
    ) -> None:
        """`code` imports the user's file, and returns what it defines. Raises StartError."""
        self._spec, self._models, self._options = spec, models, options
        self._controller, self._code = controller, code
        self._settings = _runtime_settings(spec, options)
        self._has_code = spec.predictor.has_code
        self._is_runtime_fixed = self._has_code or spec.predictor.type is not None
        # The predictor's part in loading a version. It raises StartError.
        self.finish: Callable[[ModelVersion], None] = lambda version: None
        self.external: Mapping[str, Versions] = {}  # the models that TF Serving has already

        runtime = RUNTIMES[spec.predictor.type] if spec.predictor.type else self._detect(serving)
        self.has_signatures = runtime is not _PYTHON or spec.predictor.code is None
        self._pickled_models = self._find_pickled_models(serving)
        self._external_models = [each for each in models.named if each.path is None]
        if self._external_models and (models.folder or any(x.path for x in models.named)):
            raise SpecError(
                "predictor.models: loading a model into TF Serving would unload "
                f"{quote(self._external_models[0].name)}, which has no path; "
                "give all models a path, or none"
            )
        source = models.folder or next((str(each.path) for each in models.named), "")
        if self.has_signatures and runtime.is_pickle and not options.allow_pickle and serving:
            self._offer_a_booster(serving[0])
        self.runtime = self._require(runtime, source) if self.has_signatures else runtime
        if self._is_in_tf_serving(self.runtime):
            self.external = self._tf_serving.wait_for(self._external_models)
        elif self.runtime is _TENSORFLOW:
            code()  # its imports may register operations that the graph needs
        new_client = resolve_name(self.runtime.client)
        self.client: Client = new_client(LeasingSource(registry, models), self._settings)
        self.loads_all_at_start = self.runtime is _TENSORFLOW
        self.outputs_by_position = self.client.outputs_by_position and bool(spec.predictor.code)

    def check(self, revision: Revision) -> None:
        """Raise ModelError if a version shows, before its download, that it cannot be loaded."""
        must_be_read = MLMODEL in revision.names or revision.artifact.is_archive
        must_be_read |= self.runtime.is_found_by_content or self._is_chosen_by_content(revision)
        if self.has_signatures and not must_be_read:
            files = self._files_at_hand(revision)
            self._runtime_for(revision, files).check(files, self._settings)

    def open(self, revision: Revision, folder: Path) -> ModelVersion:
        """Load a version whose files are in `folder`. Raises StartError."""
        model = self._load(revision, self._files(revision, folder)) if self.has_signatures else None
        version = ModelVersion(revision.model, revision.version, folder, model, revision)
        try:
            self.finish(version)
        except BaseException:
            self.close(version)
            raise
        decide_batching(version, self._spec.batching)
        return version

    def close(self, version: ModelVersion) -> None:
        """Release what a version holds besides memory."""
        if version.predictor is not None and version.predictor.thread is not None:
            version.predictor.thread.close()
        if version.loaded is not None:
            version.loaded.close()

    def runtime_of(self, version: ModelVersion) -> Runtime:
        """Return the runtime that has loaded a version."""
        if version.revision is None or version.folder is None:
            return self.runtime
        return self._runtime_for(version.revision, self._files(version.revision, version.folder))

    def _load(self, revision: Revision, files: ModelFiles) -> Model:
        runtime = self._runtime_for(revision, files)
        file = runtime.locate(files)
        if self._is_in_tf_serving(runtime):
            served_as = self._models.of(revision.model).served_as
            return self._tf_serving.load(revision, served_as, files, file)
        model = runtime.load(files, self._settings)
        if model.is_transformer and self._models.folder and runtime is not self.runtime:
            raise ModelError(
                f"{file} predicts nothing, so it is taken for another model's data; "
                "to serve it, list it under predictor.models.paths"
            )
        logger.info(
            "loaded %s, version %s, on %s, for %s",
            f"a model for {model.task.value}" if model.task else file,
            *(revision.version, model.provider or runtime.title),
            self._spec.public_name(revision.model),
        )
        return model

    def _detect(self, serving: list[Revision]) -> Runtime:
        """Return the runtime that the files of the serving versions show."""
        runtimes = [each for each in RUNTIMES.values() if not each.is_pickle]
        if serving and not any(each.detect(serving[0].names) for each in runtimes):
            # It may be half uploaded, so it must not decide alone.
            serving = [*serving, *filter(None, [self._controller.previous(serving[0])])]
        found = detect_runtime([x.names for x in serving], self._models.file, self._suits_the_code)
        return found or (_PYTHON if self._spec.predictor.code else DEFAULT_RUNTIME)

    def _find_pickled_models(self, serving: list[Revision]) -> set[str]:
        """Return the names of the models in `paths` whose own versions are pickles.

        After a version of another kind, a pickle is a model's data, such as a scaler.
        """
        if self._is_runtime_fixed or self._models.is_single:
            return set()
        return {
            model.name
            for model in self._models.named
            if self._detect([each for each in serving if each.model == model.name]).is_pickle
        }

    def _is_pickled_model(self, revision: Revision) -> bool:
        """Tell whether a version's pickle is its model. A model in `dir` may appear at any time."""
        if self._models.folder:
            return self._detect([revision]).is_pickle
        return revision.model in self._pickled_models

    def _offer_a_booster(self, revision: Revision) -> None:
        """Raise ModelError if a pickle that may not be loaded has a booster beside it."""
        files = self._files_at_hand(revision)
        if MLMODEL not in files.names and (boosters := found_by_content(files)):
            raise ModelError(
                f"{files.source} {PICKLE_WARNING}. To serve {listing(boosters)} in its place, "
                "name that in predictor.models.file"
            )

    def _suits_the_code(self, runtime: Runtime) -> bool:
        """Return whether the server may run such a model, which user code might load itself."""
        if runtime.is_pickle or runtime.code_needs_type:
            return not self._has_code
        is_chosen = self._spec.predictor.code is None or runtime is DEFAULT_RUNTIME
        return is_chosen or runtime.predictor_class in self._code()

    def _is_chosen_by_content(self, revision: Revision) -> bool:
        """Return whether a version's runtime is to be told from what its files hold.

        After a version of another kind, a booster may be only the first file of an upload.
        """
        if self._is_runtime_fixed or self._models.file or not needs_content(revision.names):
            return False
        previous = self._controller.previous(revision)
        return previous is None or detect_runtime([previous.names]) is None

    def _runtime_for(self, revision: Revision, files: ModelFiles) -> Runtime:
        runtime, names = self.runtime, revision.names
        if self._is_runtime_fixed or (runtime.detect(names) and not runtime.is_pickle):
            return runtime
        if self._is_chosen_by_content(revision):
            found = detect_by_content(files)
        else:
            found = detect_runtime([names], self._models.file) or runtime
        if found.is_pickle and not self._is_pickled_model(revision):
            return runtime
        return self._require(found, str(self._models.of(revision.model).path))

    def _require(self, runtime: Runtime, source: str) -> Runtime:
        if self._is_in_tf_serving(runtime):
            return runtime
        return runtime.require(self._settings, urls.shown(source))

    def _is_in_tf_serving(self, runtime: Runtime) -> bool:
        may_use = self._options.owns_tf_serving or bool(self._external_models)
        return runtime is _TENSORFLOW and self._spec.predictor.tf_serving is not None and may_use

    @cached_property
    def _tf_serving(self) -> "TfServingLoader":
        from cortex.models.tf_serving import TfServingLoader  # lazy: it imports gRPC

        folder = self._options.model_dir or self._options.cache.root
        return TfServingLoader(self._spec, self._settings, self._controller, folder)

    def _files_at_hand(self, revision: Revision) -> ModelFiles:
        """Return a version's files without a download. Only their settings can be read."""
        folder = revision.artifact.folder or self._options.cache.find(revision.artifact)
        files = self._files(revision, Path(folder or os.devnull, revision.prefix))
        if folder or revision.artifact.is_archive:
            return files
        return replace(files, read=reader_of(revision.artifact, self._options.cache.stores))

    def _files(self, revision: Revision, folder: Path) -> ModelFiles:
        model = self._models.of(revision.model)
        return ModelFiles(
            revision.names,
            folder,
            source=urls.shown(str(model.path)),
            place=f"{urls.shown(revision.artifact.url)}: version {revision.version}",
            file=model.file,
            signature_key=model.signature_key,
            openvino=model.openvino,
        )


def _runtime_settings(spec: ApiSpec, options: ModelOptions) -> RuntimeSettings:
    predictor, tensors, limits = spec.predictor, spec.tensors, spec.limits
    return RuntimeSettings(
        threads=options.threads,
        may_share_threads=options.has_own_process and predictor.code is None,
        runs_by_column=options.is_job and not predictor.has_code and not options.is_called,
        allow_pickle=options.allow_pickle,
        providers=predictor.providers,
        may_replace_openvino=spec.protocols.ovms and predictor.code is None,
        foreign_tf_serving=predictor.tf_serving.address if predictor.tf_serving else None,
        any_signature=spec.protocols.any_signature,
        missing_values=predictor.missing_values,
        folds_flat_lists=tensors.folds_flat_lists,
        null_input_is_absent=tensors.null_input_is_absent,
        plain_tf_inputs=tensors.plain_tf_inputs,
        flat_tf_outputs=tensors.flat_tf_outputs,
        is_int8=predictor.precision == "int8",
        max_texts=limits.max_texts,
        max_text_length=limits.max_text_length,
        max_image_pixels=limits.max_image_pixels,
        timeout=None if options.is_job else limits.timeout,
    )
