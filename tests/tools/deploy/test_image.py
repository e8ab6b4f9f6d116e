"""The build context. The conformance runs build it, and run what comes of that."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.boosters import saved
from tests.support.models import read_files, times, write_files
from tests.support.server import ROOT

MODEL_ONLY = "name: My_API\npredictor: {models: {path: '%s'}}"
PYTHON = "predictor: {path: predictor.py}"


@pytest.fixture
def context(cortex, tmp_path):
    def context(*arguments):
        printed = cortex("image", *arguments, "--no-build").stdout
        assert printed == f"{tmp_path}/.cortex-image\n"
        return tmp_path / ".cortex-image"

    return context


def stages(folder):
    return re.findall(r"(?m)^FROM (.+)", (folder / "Dockerfile").read_text())


def last_stage(folder):
    return (folder / "Dockerfile").read_text().rpartition("\nFROM ")[2]


def test_context_serves_with_nothing_else(context, serve, tmp_path):
    folder = context(shutil.copytree(ROOT / "examples/iris", tmp_path / "iris"))
    shutil.rmtree(tmp_path / "iris")
    spec = re.search(r"CORTEX_API_SPEC=/app/(\S+)", last_stage(folder))[1]
    flower = {"sepal_length": 6.7, "sepal_width": 3.0, "petal_length": 5.9, "petal_width": 2.3}
    assert serve(folder / spec).predict(flower)["species"] == "virginica"
    assert stages(folder) == ["${BASE} AS build", "${BASE} AS base", "base AS onnx-cpu", "onnx-cpu"]
    (wheel,) = folder.glob("*.whl")
    assert {"cortex/serve/run.sh", "cortex/tools/deploy/Dockerfile"} < {
        *zipfile.ZipFile(wheel).namelist()
    }


def test_only_a_bare_model_gives_way_to_sagemakers(context, project):
    folder = project(MODEL_ONLY % "m.onnx", files={"m.onnx": times(2)})
    assert "SM_MODEL_DIR" not in last_stage(context(folder))
    assert "ENV SM_MODEL_DIR=/opt/ml/model" in last_stage(context(folder / "m.onnx"))


def test_model_in_s3_is_baked_only_when_asked(context, project, bucket):
    bucket.put("m/1/model.onnx", times(1))
    folder = project(
        MODEL_ONLY % bucket.put("m/2/model.onnx", times(2)).removesuffix("2/model.onnx")
    )
    assert not (context(folder) / "models").exists()
    assert list(read_files(context(folder, "--bake-model") / "models").values()) == [times(2)]


def test_requirements_are_installed_before_the_code_is_copied(context, project):
    folder = project(PYTHON, "pass", {"requirements.txt": "six", ".env": "KEY=secret"})
    made = context(folder)
    assert last_stage(made).index("requirements-0.txt") < last_stage(made).index("COPY project")
    assert sorted(read_files(made / "project")) == [
        ".spec.json",
        "cortex.yaml",
        "predictor.py",
        "requirements.txt",
    ]
    write_files(folder, {"dependencies.sh": b"\xef\xbb\xbftrue\r\n"})
    steps = last_stage(context(folder))
    assert steps.index("COPY project") < steps.index("dependencies.sh") < steps.index('"pip"')
    assert (made / "project/dependencies.sh").read_bytes() == b"true\n"


@pytest.mark.parametrize(
    ("spec", "variant"),
    [
        (MODEL_ONLY % "s3://b/m.onnx" + "\ncompute: {gpu: 1}", "onnx-gpu"),
        ("predictor: {type: tensorflow, models: {path: 's3://b/m/'}}", "tensorflow"),
    ],
)
def test_variant_follows_the_spec(context, project, spec, variant):
    assert stages(context(project(spec)))[-1] == variant


def test_base_is_a_python_that_is_supported(project, tmp_path):
    """Some installers pass over a package's upper bound on Python."""
    as_later = "import sys, cortex.cli, cortex.tools.deploy.image as x; x.sys = type(sys)('sys'); "
    as_later += "x.sys.version_info = (3, 14, 0); cortex.cli.main()"
    command = ["image", project(PYTHON, "pass"), "--no-build", "-o", tmp_path / "context"]
    subprocess.run([sys.executable, "-c", as_later, *command], check=True)
    assert "ARG BASE=python:3.13-slim\n" in (tmp_path / "context/Dockerfile").read_text()
    assert 'requires-python = ">=3.10,<3.14"' in (ROOT / "pyproject.toml").read_text()


def test_files_with_secrets_stop_it_until_the_owner_decides(cortex, context, project):
    key = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64 + "\n"
    secrets = {
        "prod.env": "DATABASE_PASSWORD=x",
        "keys/id_rsa": key,
        "account.json": json.dumps({"private_key": key}),
        "credentials": "[default]\naws_secret_access_key = " + "a" * 40,
    }
    harmless = {"ca.pem": key.replace("PRIVATE KEY", "CERTIFICATE"), "pem.py": repr(key[:27])}
    folder = project(PYTHON, "pass", secrets | harmless)
    for command in (["image", folder, "--no-build"], ["push", folder, "s3://b/ml"]):
        log = cortex(*command, status=1).stderr
        assert [name for name in secrets | harmless if f'"{name}"' in log] == list(secrets)

    write_files(folder, {".cortexignore": "*.env\nkeys/\ncredentials\n!account.json"})
    made = context(folder)
    assert (secrets | harmless).keys() & read_files(made / "project").keys() == {
        "account.json",
        *harmless,
    }
    assert made.stat().st_mode & 0o077 == 0


def test_secret_in_a_models_folder_stops_it_too(cortex, tmp_path):
    folder = write_files(tmp_path / "m", {"model.onnx": times(1), "prod.env": "PASSWORD=x"})
    assert '"prod.env"; move them' in cortex("image", folder, "--no-build", status=1).stderr


def test_folder_with_other_files_is_not_overwritten(cortex, project):
    folder = project(PYTHON, "pass")
    assert "did not write" in cortex("image", folder, "-o", folder, status=1).stderr
    assert sorted(read_files(folder)) == ["cortex.yaml", "predictor.py"]


def test_first_builder_that_works_is_run(cortex, project, tmp_path):
    folder, tools = project(MODEL_ONLY % "s3://b/m.onnx"), tmp_path / "bin"
    only_these_tools = {"env": os.environ | {"PATH": str(tools)}}
    assert "to build it, run: docker build" in cortex("image", folder, **only_these_tools).stderr

    write_files(tools, {"docker": "#!/bin/sh\nexit 1", "buildah": '#!/bin/sh\necho "got $*"'})
    for each in tools.iterdir():
        each.chmod(0o755)
    built = cortex("image", folder, **only_these_tools)
    assert built.stdout == "my-api\n"
    assert (
        f"got build --format=docker --layers --tag=my-api {tmp_path}/.cortex-image" in built.stderr
    )
    failed = cortex("image", folder, "--builder=docker", status=1, **only_these_tools)
    assert (failed.stdout, "docker failed with status 1" in failed.stderr) == ("", True)
    assert (
        json.loads((tmp_path / ".cortex-image/project/.spec.json").read_text())["name"] == "My_API"
    )


def test_booster_brings_its_extra_and_no_other(context, tmp_path, bucket):
    folder = write_files(tmp_path / "m", {"1/m.txt": saved("m.txt"), "1/metrics.json": "{}"})
    extras = (context(folder) / "packages/extras.txt").read_text()
    assert "lightgbm" in extras and "xgboost" not in extras
    assert "libgomp1" in last_stage(tmp_path / ".cortex-image")
    extras = (context(bucket.put("m.json", saved("m.json"))) / "packages/extras.txt").read_text()
    assert 'xgboost-cpu>=3.1; sys_platform == "linux"\n' in extras and "lightgbm" not in extras
