"""Lists the code in `cortex.compat` that lower layers call, as "module:attribute" strings.

This is the only file outside `cortex.compat` that names other servers. A string is imported when
it is first loaded, so an API pays only for what it uses. The comment above a function's string
gives that function's arguments and result.
"""

import pkgutil
from typing import Any

# Cortex's releases

# (document, path, keys): raises SpecError for an entry that is for a release that is not served.
CHECK_RELEASE = "cortex.compat.cortex.releases:check_release"
# (selection) -> Selection: the API under today's keys, with its release's options.
APPLY_RELEASE = "cortex.compat.cortex.releases:apply_release"

# Lists of models, as TF Serving and OVMS write them

# (folder) -> Path | None: the list that a folder holds.
FIND_MODEL_LIST = "cortex.compat.tf_serving:find_model_list"
# (source, path) -> Document | None: that list as a spec, or None if the file is not a list.
READ_MODEL_LIST = "cortex.compat.tf_serving:read_model_list"

# Jobs

# By `predictor.type`: (request, is_table_row, spec) -> a row's request, as such code takes it.
JOB_ROW_ADAPTERS = {"seldon": "cortex.compat.seldon.rest:row_request"}

# Predictors that are plain functions, as in Cortex's early releases

# (PredictorSource) -> Predictor
BUILD_FROM_FUNCTIONS = "cortex.compat.cortex.functions:build_predictor"
# (what the file defines, the class's name) -> str | None: advice for a file without that class.
MISSING_CLASS_HINT = "cortex.compat.cortex.functions:missing_class_hint"

# Predictors that are written for another server, by `predictor.type`

# (url, class_name, environ) -> (folder, Document) | None: the spec that a target implies.
FIND_PREDICTORS = ("cortex.compat.mlserver.settings:find", "cortex.compat.seldon.settings:find")
# (spec, entry, environ) -> ApiSpec: the spec, with that server's own settings under its keys.
APPLY_SETTINGS = {
    "mlserver": "cortex.compat.mlserver.settings:apply_settings",
    "seldon": "cortex.compat.seldon.settings:apply_settings",
}
# (PredictorSource) -> Predictor
BUILD_PREDICTOR = {
    "mlserver": "cortex.compat.mlserver.predictor:build_predictor",
    "seldon": "cortex.compat.seldon.predictor:build_predictor",
}
# Variables that describe the API and not the machine, so that they count when it is deployed.
API_VARIABLES = ("SELDON_GENERATION", "MLSERVER_MODEL_IMPLEMENTATION")
# The extras that these predictors need, which `cortex image --extra` offers.
EXTRAS = ("mlserver",)
# What `cortex serve --help` says of these targets.
TARGETS_HELP = "TARGET may also be a Seldon class or an MLServer folder."

# Protocols

# A tuple of `Path`s and a dict of `GrpcMethod`s, which every realtime API answers.
HTTP_PATHS = "cortex.compat.seldon.routes:PATHS"
GRPC_METHODS = "cortex.compat.seldon.grpc:METHODS"
# The `Route` of each frame that comes to --flatbuffers-port.
FRAME_ROUTE = "cortex.compat.seldon.flatbuffers:FRAME_ROUTE"
# By `protocols.predict`: the `Route` of /predict, and its OpenAPI schemas with the body's first.
PREDICT_ROUTES = {"seldon": "cortex.compat.seldon.routes:PREDICT"}
PREDICT_SCHEMAS = {"seldon": "cortex.compat.seldon.routes:SCHEMAS"}
# For the console's snippets: a path, and the key under which it takes a /predict body.
JSON_ENDPOINTS = {"Seldon": ("/api/v1.0/predictions", "jsonData")}


def load(name: str) -> Any:
    """Import and return the object that a "module:attribute" string names."""
    return pkgutil.resolve_name(name)
