"""The JSON Schema accepts what a server does, and marks mistakes."""

import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from cortex.tools.json_schema import json_schema
from tests.support.manifests import EVERYTHING
from tests.support.server import ROOT

SCHEMA = Draft7Validator(json.loads(json_schema()))


def test_schema_is_valid():
    SCHEMA.check_schema(SCHEMA.schema)


def test_every_spec_in_the_examples_and_docs_fits():
    texts = [path.read_text() for path in ROOT.glob("examples/*/cortex.yaml")] + [EVERYTHING]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        texts += re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(texts) > 20
    for text in texts:
        SCHEMA.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "predictor: {treads_per_process: 2}",
        "predictor: {threads_per_process: 0}",
        "predictor: {type: torch}",
        "limits: {timeout: 60}",
        "limits: {max_body_size: large}",
        "tracker: {key: label}",
        "name: a b",
        "compute: {cpus: 1}",
        "[{name: a, rollout: {mode: shadow, share: 2}}]",
        "[{name: a, kind: TrafficSplitter, apis: [{name: b}]}]",
    ],
)
def test_mistake_is_marked(text):
    assert not SCHEMA.is_valid(yaml.safe_load(text))
