"""The help of the `cortex` command is complete, and showing it is quick."""

import subprocess
import sys

import click
import pytest

from cortex.cli import main


def commands_below(group):
    for command in group.commands.values():
        yield command
        if isinstance(command, click.Group):
            yield from commands_below(command)


def test_every_command_and_flag_has_help():
    for command in commands_below(main):
        flags = [each for each in command.params if isinstance(each, click.Option)]
        assert command.help, command.name
        assert [flag.name for flag in flags if not flag.help and not flag.hidden] == []


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], ["cortex.config", "cortex.lib.storage", "cortex.tools"]),
        (["serve", "--help"], ["boto3", "cortex.tools", "grpc", "numpy", "onnxruntime"]),
        (["check", "--help"], ["numpy"]),
    ],
)
def test_command_imports_only_what_it_needs(arguments, unwanted):
    code = (
        f"import sys; from cortex.cli import main; main({arguments}, standalone_mode=False); "
        f"sys.exit(', '.join(sys.modules.keys() & {unwanted}) or None)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
