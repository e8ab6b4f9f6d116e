"""What a worker and the keeper say to each other. All of it can pass between processes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import RolloutSpec
from cortex.lib.errors import StartError
from cortex.models.policy import Score
from cortex.models.version import Revision

if TYPE_CHECKING:  # it imports gRPC
    from cortex.lib.client.tf_registration import Export


class ProjectStamp(Struct, frozen=True):
    """Digests that are the same for a copy of the project in another folder."""

    predictor: str  # of the file at `predictor.path`; empty for a model with no code
    code: str  # of the Python files, the examples and the settings that bear on a verdict
    files: str  # of that, the project's other files and its variables


class ControllerConfig(Struct, frozen=True):
    """Workers whose terms have one identity share a keeper."""

    models: ModelsSpec
    lone_name: str | None  # what a lone model is called in reports
    rollout: RolloutSpec | None
    tensorflow: bool  # whether a SavedModel or an IR is what to look for
    cache_dir: Path
    has_code: bool
    records: str | None  # the folder for verdicts. None: they are neither read nor kept
    second_copy: str | None  # the API's name, if verdicts are also kept beside local models
    project: ProjectStamp | None  # None: every refusal holds, whichever project it was made under
    # The project's `env` and `.env`, where they bear on storage.
    variables: tuple[tuple[str, str], ...] = ()

    def identity(self) -> "ControllerConfig":
        """Gives them without the digest of files that a running predictor may write."""
        return replace(self, project=self.project and replace(self.project, files=""))


class Plan(Struct, frozen=True):
    """The wanted state of one model."""

    serving: tuple[Revision, ...] = ()  # the lowest version first; the last is "latest"
    trial: Revision | None = None  # to be loaded and gated
    is_rolling: bool = False  # the trial has passed everywhere, and now gets its copy or share


class Baseline(Struct, frozen=True):
    """What a model's latest version is compared with, if it has not served before."""

    served: Revision | None  # what the record says was current
    earlier: tuple[Revision, ...]  # the versions that callers may know, the likeliest first


# Those that have changed, by model. None: the model is gone.
Plans = Mapping[str, Plan | None]
ApplyPlans = Callable[[Plans], None]


class ControllerClient(Protocol):
    """One worker's way to the keeper. Each call waits for its answer, and any thread may call."""

    def join(self, terms: ControllerConfig) -> None:
        """The first plans have been followed when it returns. Raises StartError."""

    def ready(self) -> None:
        """From now on, no trial is admitted until this worker has passed it."""

    def trying(self, edition: Revision) -> None:
        """Should the worker die before it reports, that edition is to blame."""

    def report(self, edition: Revision, problem: StartError | None) -> bool:
        """Gives whether the edition has been, or will be, replaced."""

    def waive(self, edition: Revision) -> None:
        """It may be admitted untried: this worker would load it only on first use."""

    def before(self, edition: Revision) -> Revision | None:
        """The next lower version in storage."""

    def baselines(self) -> dict[Revision, Baseline]:
        """Gives the latest versions that a starting worker has to compare with earlier ones."""

    def baseline(self, edition: Revision) -> Baseline | None:
        """Gives what the edition is to be compared with, if it is new and is or would be latest."""

    def why_signature_may_change(self, edition: Revision) -> str | None:
        """Gives the reason, if the edition may serve though it would break callers."""

    def score(self, edition: Revision, score: Score, can_compare: bool) -> None:
        """What has been seen since the last."""

    def status(self, for_callers: bool) -> list[dict[str, object]]: ...

    def decide(self, model: str, promote: bool) -> dict[str, object]:
        """Raises HTTPError."""

    def refresh(self) -> None:
        """Lists storage now. The new plans have been followed when it returns."""

    def register(self, export: "Export") -> int:
        """Gives its number in TF Serving. Raises StartError."""

    def unregister(self, export: "Export") -> None: ...

    def renew(self, export: "Export", number: int, timeout: float) -> None:
        """TF Serving has lost it, as after a restart."""
