import io
import logging

import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.runtime import progress

pytestmark = pytest.mark.each_jax

X = np.ones(3, np.float32)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_one_line_that_is_erased_even_by_an_error(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "stablehlo_passes")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with pytest.raises(KeyError), progress.step("tuning"), progress.step("a rather long step"):
        raise KeyError
    outer = "stablehlo-passes: tuning"
    assert terminal.getvalue().split("\r\x1b[K") == [
        "",
        outer,
        f"{outer}: a rather long",
        outer,
        "",
    ]
    assert not caplog.messages


@pytest.mark.usefixtures("fake_passes")
def test_checking_and_tuning_are_logged_without_a_terminal(caplog, capsys, tmp_path, monkeypatch):
    caplog.set_level(logging.INFO, "stablehlo_passes")
    monkeypatch.setenv("STABLEHLO_PASSES_CACHE", str(tmp_path))
    with pytest.raises(shp.Error):
        shp.optimize(jnp.sin, pipeline="sine-to-cosine").check(X)
    shp.optimize(jnp.sin, pipeline="sine-to-cosine", tune=True)(X)
    assert {
        "checking: the original",
        "checking: the reference in float64, run 2",
        "tuning: rewriting",
        "tuning: checking the results: the original: compiling",
    } <= set(caplog.messages)
    assert not capsys.readouterr().err
