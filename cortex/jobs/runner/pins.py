"""Keeps a job to the models that its first runner loaded."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from cortex.config.spec import ApiSpec, Choice
from cortex.jobs.state.records import PinnedModels, PinnedVersion
from cortex.lib.errors import ModelError
from cortex.lib.storage.artifact import content_digest, has_changed
from cortex.lib.wording import quote
from cortex.models.version import Revision

if TYPE_CHECKING:
    from cortex.core.api import Api


def pinned_spec(spec: ApiSpec, pins: PinnedModels | None) -> ApiSpec:
    """Storage is listed once, and with `pins` only those versions are looked for."""
    if (models := spec.predictor.models) is None:
        return spec
    named = {each.name: each for each in models.named}
    for name, versions in pins.models.items() if pins else ():
        if (name in named or models.folder) and (model := models.of(name)).path:
            listed = tuple(each.version for each in versions)
            named[name] = replace(model, choice=Choice(None, listed, model.choice.labels))
    models = replace(models, named=tuple(named.values()), poll_interval=None)
    predictor = replace(spec.predictor, models=models)
    return replace(spec, predictor=predictor, rollout=None if pins else spec.rollout)


def confirmed(api: "Api", pins: PinnedModels | None, *, is_needed: bool) -> PinnedModels:
    """Those of what has been loaded. Raises ModelError if that is not what `pins` says."""
    models = api.spec.predictor.models
    if not (is_needed and api.supply and models):
        return PinnedModels({})
    loaded: dict[str, list[PinnedVersion]] = {}
    for edition in api.supply.editions():
        if has_changed(edition.bundle):  # Only this machine's copy is left of what would serve.
            raise ModelError(
                f"version {edition.version} of {quote(api.spec.shown(edition.model))} has been "
                "overwritten with files that have not passed the gate; put its files back, "
                "or let the new ones in"
            )
        digest = _digest(edition, reads_files=not models.folder)
        loaded.setdefault(edition.model, []).append(PinnedVersion(edition.version, digest))
    for name in (each.name for each in models.named if each.path is None):  # TF Serving has it
        versions = [
            PinnedVersion(each, "") for each, _ in reversed(api.catalogue.of(name).listed())
        ]
        loaded[name] = pins.models.get(name, versions) if pins else versions
    for name, versions in pins.models.items() if pins else ():
        if loaded.get(name) != versions:
            raise ModelError(
                f"version {versions[0].version} of {quote(api.spec.shown(name))} has changed since "
                "the job began; put its files back, or submit a new job"
            )
    return pins or PinnedModels({name: versions for name, versions in loaded.items() if versions})


def _digest(edition: Revision, *, reads_files: bool) -> str:
    """Return what identifies a version's files on any machine. A local file's tag would not."""
    if edition.is_local:
        return content_digest(edition.bundle.entries, reads_files=reads_files)
    return edition.key
