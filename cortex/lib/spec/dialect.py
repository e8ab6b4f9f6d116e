"""What differs between our own spec and old Cortex releases, as data chosen once."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class Dialect(Struct, frozen=True):
    """The defaults are our own behaviour."""

    release: str | None = None

    # Defaults for keys that the file leaves out.
    threads: int = 1
    timeout: float | None = 60.0
    missing_values: Literal["refuse", "nan"] = "refuse"
    cors_origins: tuple[str, ...] = ()
    default_endpoint: str | None = None

    # User code and its input.
    project_before_packages: bool = True
    query_chooses_model: bool = True  # Cortex left ?model= and ?version= to the predictor
    folds_flat_lists: bool = False
    null_input_is_absent: bool = False

    # Replies.
    message: str = "make a prediction by sending a POST request to this endpoint"
    summary_key: str | None = None
    sorted_json: bool = False
    failure_status: int | None = None
    malformed_json_text: str | None = None
    preflight_status: int = 204
    cors_credentials: bool = False

    # Metrics.
    app_name_tag: bool = False
    tracks_rows: bool = True
    classes_folder: str = "classes"


OWN = Dialect()

_CORTEX_0_13 = Dialect(
    release="0.13",
    threads=4,
    timeout=None,
    missing_values="nan",
    cors_origins=("*",),
    default_endpoint="/{name}",
    project_before_packages=False,
    query_chooses_model=False,
    folds_flat_lists=True,
    null_input_is_absent=True,
    message="make a prediction by sending a post request to this endpoint with a json payload",
    summary_key="model_signature",
    sorted_json=True,
    failure_status=406,
    malformed_json_text="malformed json",
    preflight_status=200,
    cors_credentials=True,
    tracks_rows=False,
    classes_folder="{id}/classes",
)

RELEASES = {
    "0.12": replace(
        _CORTEX_0_13, release="0.12", default_endpoint="/{app}/{name}", app_name_tag=True
    ),
    "0.13": _CORTEX_0_13,
}
