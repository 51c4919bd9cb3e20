"""Running the command line from tests."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from tokendrive.cli import app


def invoke(*args):
    """Run a command in this process and return its stdout. A UserError is raised as it is."""
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def invoke_json(*args):
    return json.loads(invoke(*args, "--json"))


def command(*args):
    return [sys.executable, "-m", "tokendrive", *map(str, args)]


def run(*args, code=0, **kwargs):
    """Run a command in a process of its own."""
    result = subprocess.run(command(*args), capture_output=True, text=True, timeout=600, **kwargs)
    assert result.returncode == code, result.stderr
    return result
