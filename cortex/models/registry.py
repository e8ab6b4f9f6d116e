"""Wires an API's models together: the keeper's plans, the shelf, a runtime and its client."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from cortex.config.models import handed_over
from cortex.config.spec import ApiSpec
from cortex.lib.errors import SpecError, StartError, StorageError
from cortex.lib.metrics.prometheus import Family, Snapshot, gauge
from cortex.lib.storage import urls
from cortex.lib.storage.artifact import has_changed
from cortex.lib.storage.cache import DownloadCache
from cortex.models.context import ModelContext
from cortex.models.follower import Follower
from cortex.models.gate import Gate
from cortex.models.loader import LoadOptions, ModelLoader
from cortex.models.protocol import ApplyPlans, ControllerClient, ControllerConfig, ProjectStamp
from cortex.models.rollout import Shadow
from cortex.models.validation import Validator
from cortex.models.version import LATEST, ModelVersion, Revision

# Of the variables that the libraries for storage read.
_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GCS", "GOOGLE_", "HF_", "SSL_CERT_", "STORAGE_EMULATOR")
_SUFFIXES = ("_PROXY", "_CA_BUNDLE")


class Supply:
    """It has the models' files when it is made. `names` imports the user's code."""

    def __init__(
        self,
        spec: ApiSpec,
        setting: LoadOptions,
        names: Callable[[], Mapping[str, Any]],
        project: ProjectStamp | None,
        is_thorough: bool,
        is_job: bool = False,
    ) -> None:
        assert spec.predictor.models is not None
        self._spec, self._setting = spec, setting
        self._models = models = handed_over(spec, spec.predictor.models, setting.model_dir)
        self._bundles = DownloadCache(setting.cache.root, setting.cache.stores)
        self._follower = follower = Follower(spec, models, self._bundles, setting.connect or _alone)
        self._prover = Validator(spec, models, follower, is_thorough=is_thorough, is_job=is_job)
        follower.check_first_use = self._prover.check_first_use
        self.catalogue, self.decide = follower.catalogue, follower.steward.decide
        self.lone = models.named[0].name if models.lone else None
        self.has_folder = bool(models.lone and models.named[0].path)
        self.is_spare: Callable[[], bool] = lambda: False

        # A server leaves its copies for the next start, which may find the originals overwritten.
        self._drop_copies = weakref.finalize(self, follower.shelf.drop_own_copies)

        follower.steward.join(self._terms(project))
        self._opener = loader = ModelLoader(
            spec, models, setting, self.catalogue, follower.steward, follower.serving(), names
        )
        follower.shelf.opener, self.client, self.kind = loader, loader.client, loader.runtime.name
        self.catalogue.models.update(loader.external)
        self._served = list(loader.external)  # the models that TF Serving has already
        if spec.rollout and spec.rollout.mode == "shadow" and not self._opener.has_signatures:
            raise SpecError(
                "rollout.mode: a shadow repeats what a client gave an ONNX or TensorFlow model, "
                'and a Python predictor runs its models itself; use "canary"'
            )
        self._prover.outputs_by_place = loader.outputs_by_position
        self._prover.fetch(self._opener.check)

    def finish_with(self, finish: Callable[[ModelVersion], None]) -> None:
        """The predictor's part in loading each version."""
        self._opener.finish = finish
        for name in self._served:
            if latest := self.catalogue.of(name).latest():
                finish(latest)

    def start(self, build: Callable[[], Gate | None], *, is_lazy: bool) -> None:
        is_bare, plan = self._spec.predictor.code is None, self._follower.plan

        def is_eager(edition: Revision) -> bool:
            is_latest = edition in plan(edition.model).serving[-1:]
            is_due = is_latest and (is_bare or not self._models.folder)
            return not is_lazy and (is_due or self.kind == "tensorflow")

        self._prover.start(is_eager, build)

    def follow(self) -> None:
        """From now on its models change as storage does."""
        follower, rollout = self._follower, self._spec.rollout
        self._drop_copies.detach()
        if rollout:
            follower.shadow = Shadow(
                rollout, follower.shelf, follower.steward, lambda: self.is_spare()
            )
            follower.shadow.can_compare = self._opener.has_signatures
        threading.Thread(target=self._follow, name="cortex-trials", daemon=True).start()

    def _follow(self) -> None:
        for edition in self.editions():
            with suppress(StartError):
                if has_changed(edition.bundle):  # so its copy is all that is left of it
                    self._follower.shelf.fetch(edition)
        for source in filter(None, [self._models.folder, *(x.path for x in self._models.named)]):
            with suppress(StorageError):
                self._bundles.sweep(source)
        self._bundles.sweep_orphans()
        self._prover.follow()

    def is_stored(self, model: str) -> bool:
        return self._follower.knows(model)

    def load(self, model: str, anew: bool) -> None:
        """Returns once its latest version is in memory. Raises HTTPError."""
        follower = self._follower
        follower.restore(model)
        if anew:
            follower.steward.refresh()
        versions = self.catalogue.of(model)
        while anew and (plan := follower.plan(model)).trial and not plan.is_rolling:
            follower.wait_for_change(model, plan)
        versions.lease(LATEST, ModelContext(is_live=False), None)

    def unload(self, model: str) -> None:
        self._follower.withhold(model)

    def editions(self) -> list[Revision]:
        """Those that serve."""
        return self._follower.serving()

    def has_versions(self, model: str) -> bool:
        """Of our own, and not as TF Serving chooses."""
        return bool(self._follower.plan(model).serving or self._follower.plan(model).trial)

    def status(self, *, for_callers: bool = True) -> list[dict[str, object]]:
        """For `GET /models`."""
        theirs: list[dict[str, object]] = [
            {
                "name": self._spec.shown(name),
                "versions": [
                    {"version": version, "state": "serving", "error": None}
                    for version, _ in self.catalogue.of(name).listed()
                ],
                "labels": dict(self._models.of(name).choice.labels),
                "rollout": None,
                "error": None,
            }
            for name in self._served
        ]
        ours = self._with_providers(self._follower.steward.status(for_callers))
        return sorted(ours + theirs, key=lambda x: str(x["name"]))

    def _with_providers(self, models: list[Any]) -> list[dict[str, object]]:
        """Add what each version runs on, for those that this process has loaded."""
        found = {
            (self._spec.shown(each.name), each.version): {"provider": provider}
            for each in self._follower.shelf.warm.copy().values()
            if (provider := getattr(each.loaded, "provider", None))
        }
        return [
            model
            | {
                "versions": [
                    x | found.get((model["name"], x["version"]), {}) for x in model["versions"]
                ]
            }
            for model in models
        ]

    def snapshot(self) -> Snapshot:
        shelf = self._follower.shelf
        in_memory, on_disk = shelf.counts()
        return {
            "cortex_models_in_memory": gauge("Versions loaded, loading or leaving.", in_memory),
            "cortex_models_on_disk": gauge("Versions whose files are held.", on_disk),
            "cortex_model_loads": Family(
                "counter", "Versions that have been loaded.", {("_total", ()): shelf.loads}
            ),
        }

    def close(self) -> None:
        self._bundles.close()
        self._drop_copies()
        self.is_spare = lambda: False  # Python's exit aborts under a thread that is in a model

    def _terms(self, project: ProjectStamp | None) -> ControllerConfig:
        spec, setting = self._spec, self._setting
        variables = tuple(
            (name, value)
            for name, value in sorted(os.environ.items())
            if name.upper().startswith(_PREFIXES) or name.upper().endswith(_SUFFIXES)
        )
        state_dir = setting.state_dir
        return ControllerConfig(
            models=self._models,
            lone_name=spec.name if self.lone else None,
            rollout=spec.rollout,
            tensorflow=spec.predictor.code is None or spec.predictor.type not in (None, "python"),
            cache_dir=setting.cache.root,
            has_code=spec.predictor.code is not None,
            records=urls.join(spec.state_root(state_dir), "rollouts") if state_dir else None,
            second_copy=spec.name if spec.rollout and not spec.metadata_root else None,
            project=project,
            variables=variables,
        )


def _alone(follow: ApplyPlans) -> ControllerClient:
    from cortex.models.controller import ControllerPool

    return ControllerPool().member(follow)
