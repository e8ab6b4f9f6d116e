"""Where a project's own modules and packages go on the import path."""

import os
from collections.abc import Sequence


def first_package_folder(path: Sequence[str]) -> int:
    """Nothing goes before this, since the server goes on importing from the standard library."""
    names = map(os.path.basename, path)
    return next((at for at, x in enumerate(names) if x.endswith("-packages")), len(path))
