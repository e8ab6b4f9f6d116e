"""Lists the code in `cortex.compat` that lower layers call, as "module:attribute" strings.

This is the only file outside `cortex.compat` that names other servers. A string is imported when
it is first loaded, so an API pays only for what it uses.
"""

import pkgutil
from typing import Any

# Lists of models, as TF Serving and OVMS write them

# (folder) -> Path | None: the list that a folder holds.
FIND_MODEL_LIST = "cortex.compat.tf_serving:find"
# (source, path) -> Document | None: that list as a spec, or None if the file is not a list.
READ_MODEL_LIST = "cortex.compat.tf_serving:read"


def load(name: str) -> Any:
    """Import and return the object that a "module:attribute" string names."""
    return pkgutil.resolve_name(name)
