"""Checks the rules of docs/architecture.md that the linters do not."""

import ast
import graphlib
import re
from collections import Counter

from tests.support.server import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in ROOT.glob("cortex/**/*.py")
}
TREES = {module: ast.parse(text) for module, text in SOURCES.items()}


def imported_by(tree):
    """Includes the imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


def test_no_import_cycles():
    graph = {module: set(imported_by(tree)) for module, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(TREES)


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_the_plugin_table_names_other_servers_outside_compat():
    others = re.compile(r"(?i)seldon|mlserver|cortex 0\.\d")
    naming = {module for module, text in SOURCES.items() if others.search(text)}
    assert {x for x in naming if not x.startswith("cortex.compat")} == {"cortex.config.plugins"}
