"""What a worker and the keeper say to each other. All of it can pass between processes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import StartError
from cortex.lib.lifecycle.verdict import Score
from cortex.lib.model.edition import Edition
from cortex.lib.spec.api_spec import ModelsSpec, RolloutSpec, TfServingSpec


class ProjectStamp(Struct, frozen=True):
    """Digests that are the same for a copy of the project in another folder."""

    predictor: str  # of the file at `predictor.path`; empty for a model with no code
    code: str  # of the Python files, the examples and the settings that bear on a verdict
    files: str  # of that, the project's other files and its variables


class Terms(Struct, frozen=True):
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

    def identity(self) -> "Terms":
        """Gives them without the digest of files that a running predictor may write."""
        return replace(self, project=self.project and replace(self.project, files=""))


class Plan(Struct, frozen=True):
    """The wanted state of one model."""

    serving: tuple[Edition, ...] = ()  # the lowest version first; the last is "latest"
    trial: Edition | None = None  # to be loaded and gated
    is_rolling: bool = False  # the trial has passed everywhere, and now gets its copy or share


class Baseline(Struct, frozen=True):
    """What a model's latest version is compared with, if it has not served before."""

    served: Edition | None  # what the record says was current
    earlier: tuple[Edition, ...]  # the versions that callers may know, the likeliest first


# Those that have changed, by model. None: the model is gone.
Plans = Mapping[str, Plan | None]
Follow = Callable[[Plans], None]


class Export(Struct, frozen=True):
    """A SavedModel on disk, for a TF Serving to load."""

    server: TfServingSpec
    name: str
    version: int
    key: str
    folder: Path
    files: tuple[str, ...]
    cache_dir: Path
    shared_dir: Path | None  # where TF Serving sees it at the same path; None: it sees all we do


class Steward(Protocol):
    """One worker's way to the keeper. Each call waits for its answer, and any thread may call."""

    def join(self, terms: Terms) -> None:
        """The first plans have been followed when it returns. Raises StartError."""

    def ready(self) -> None:
        """From now on, no trial is admitted until this worker has passed it."""

    def trying(self, edition: Edition) -> None:
        """Should the worker die before it reports, that edition is to blame."""

    def report(self, edition: Edition, problem: StartError | None) -> bool:
        """Gives whether the edition has been, or will be, replaced."""

    def waive(self, edition: Edition) -> None:
        """It may be admitted untried: this worker would load it only on first use."""

    def before(self, edition: Edition) -> Edition | None:
        """The next lower version in storage."""

    def baselines(self) -> dict[Edition, Baseline]:
        """Gives the latest versions that a starting worker has to compare with earlier ones."""

    def baseline(self, edition: Edition) -> Baseline | None:
        """Gives what the edition is to be compared with, if it is new and is or would be latest."""

    def why_signature_may_change(self, edition: Edition) -> str | None:
        """Gives the reason, if the edition may serve though it would break callers."""

    def score(self, edition: Edition, score: Score, can_compare: bool) -> None:
        """What has been seen since the last."""

    def status(self, for_callers: bool) -> list[dict[str, object]]: ...

    def decide(self, model: str, promote: bool) -> dict[str, object]:
        """Raises HTTPError."""

    def refresh(self) -> None:
        """Lists storage now. The new plans have been followed when it returns."""

    def register(self, export: Export) -> int:
        """Gives its number in TF Serving. Raises StartError."""

    def unregister(self, export: Export) -> None: ...

    def renew(self, export: Export, number: int, timeout: float) -> None:
        """TF Serving has lost it, as after a restart."""
