"""Runs each folder of lit_tests/."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import fork_server

pytestmark = pytest.mark.each_jax

pytest.importorskip("lit")

LIT_TESTS = Path(__file__).parents[1] / "lit_tests"
FOLDERS = sorted({path.parent.name for path in LIT_TESTS.glob("*/*.mlir")})


@pytest.fixture(scope="module")
def forked_command():
    with fork_server.serving() as words:
        yield shlex.join(words)


def assert_passes(*arguments):
    command = [Path(sys.executable).with_name("lit"), "--verbose", "--workers=1", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("folder", FOLDERS)
def test_lit(folder, forked_command):
    assert_passes(f"-Dcommand={forked_command}", LIT_TESTS / folder)


def test_plain_lit_runs_the_installed_command():
    assert_passes(min(LIT_TESTS.glob("cli/*.mlir")))
