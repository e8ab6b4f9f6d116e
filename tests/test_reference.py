"""The two files in docs/ that are generated from the code."""

import re
import runpy

from cortex.tools.json_schema import json_schema
from tests.support.server import ROOT

PUBLISHED = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def test_reference_is_up_to_date():
    reference = runpy.run_path(str(ROOT / "scripts/reference.py"))["reference"]
    assert reference() == PUBLISHED, "run: make reference"


def test_json_schema_is_up_to_date():
    published = (ROOT / "docs/cortex.schema.json").read_text(encoding="utf-8")
    assert json_schema() == published, "run: make reference"


def test_reference_names_every_variable_in_the_source():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("cortex/**/*.py"))
    variables = set(re.findall(r'"(CORTEX_\w*[A-Z])"', source))
    missing = {name for name in variables if f"`{name}`" not in PUBLISHED}
    assert not missing, "add them to VARIABLES in scripts/reference.py"
