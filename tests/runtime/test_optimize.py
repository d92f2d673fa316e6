"""What `optimize` adds to `jax.jit`: reports, checks, requirements and the fallback."""

import inspect
import os
import shlex
import socket
import subprocess
import sys
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.cli.main import main

X = np.linspace(0.1, 1, 8, dtype=np.float32)
pytestmark = [pytest.mark.each_jax, pytest.mark.usefixtures("fake_passes")]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def declined_lines(function, *arguments):
    report = shp.optimize(function, pipeline="simplify,sine-to-cosine").report(*arguments)
    assert {entry.source.file for entry in report.declines()} == {__file__}
    return [entry.source.line for entry in report.declines()]


def test_each_use_of_a_library_jit_has_its_own_line():
    def function(x):
        first = jnp.tan(x)
        return jnp.tan(first)

    assert declined_lines(function, X) == [
        line_of(function, "first ="),
        line_of(function, "return"),
    ]


def test_the_line_is_inside_the_users_own_jit():
    @jax.jit
    def inner(x):
        return jnp.tan(x) + 1

    assert declined_lines(lambda x: inner(x) * 2, X) == [line_of(inner, "jnp.tan")]


def test_the_line_is_found_through_many_flax_frames():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            layers = nn.Sequential([jnp.tan])
            for _ in range(4):
                layers = nn.Sequential([layers])
            return layers(x)

    assert declined_lines(Model().apply, {}, X) == [line_of(Model, "return layers(x)")]


def test_reports_belong_to_their_signatures():
    fast = shp.optimize(lambda x: jnp.sin(x) if x.ndim else jnp.tan(x), pipeline="sine-to-cosine")
    for _ in range(2):
        assert [entry.outcome for entry in fast.report(X).entries] == ["rewritten"]
        assert [entry.outcome for entry in fast.report(1.0).entries] == ["declined"]
    assert "nothing will change" in str(shp.optimize(lambda x: None).report(X))


def test_lower_shows_the_rewritten_program():
    lowered = shp.optimize(jnp.sin, pipeline="sine-to-cosine").lower(jax.typeof(X))
    assert isinstance(lowered, jax.stages.Lowered)
    assert "stablehlo.cosine" in lowered.as_text() and "stablehlo.sine" not in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(X), np.cos(X), rtol=1e-6)


def test_jax_s_own_cache_is_left_alone():
    stock = jax.jit(lambda x: jnp.sin(x))
    shp.optimize(stock, pipeline="sine-to-cosine")(X)
    np.testing.assert_allclose(stock(X), np.sin(X), rtol=1e-6)


def test_check_names_the_result_that_differs():
    fast = shp.optimize(lambda x: {"good": x + 1, "bad": jnp.sin(x)}, pipeline="sine-to-cosine")
    with pytest.raises(shp.Error, match=r"1 of 2 results differ\n  result\['bad'\]: relative"):
        fast.check(X)


def test_check_leaves_donated_arguments():
    x = jnp.array(X)
    assert shp.optimize(lambda x: x * 2, donate_argnums=0).check(x).agrees
    assert not x.is_deleted()


@pytest.mark.parametrize(
    ("function", "required", "message"),
    [
        (jnp.exp, "sine-to-cosine", "did not fire"),
        (lambda x: jnp.sin(jnp.tan(x)), "sine-to-cosine", "a tangent is no sine"),
        (lambda x: jnp.sin(jnp.tan(x)), "record", "a tangent is no sine"),
    ],
)
def test_unmet_requirements(function, required, message):
    fast = shp.optimize(function, pipeline="sine-to-cosine,record", require=[required])
    with pytest.raises(shp.Error, match=message):
        fast(X)


def test_met_requirements():
    fast = shp.optimize(jnp.sin, pipeline="sine-to-cosine", require=["sine-to-cosine"])
    np.testing.assert_allclose(fast(X), np.cos(X), rtol=1e-6)


def test_a_failing_pass_warns_once_and_the_original_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fast = shp.optimize(jnp.sin, pipeline="sine-to-cosine,crash")
    with pytest.warns(RuntimeWarning, match="pass 'crash' failed") as caught:
        np.testing.assert_allclose(fast(X), np.sin(X), rtol=1e-6)
        fast(X[:2])
        assert "a bug" in fast.report(X).declines()[0].message
    [warning] = caught
    assert main(shlex.split(str(warning.message).partition("stablehlo-passes ")[2])) == 1
    assert "pass 'crash' failed" in capsys.readouterr().err


def test_a_failing_pass_raises_without_the_fallback():
    with pytest.raises(shp.Error, match="pass 'crash' failed"):
        shp.optimize(jnp.sin, pipeline="crash", fallback=False)(X)


def test_an_outer_grad_warns_only_if_it_costs_a_rewrite():
    def loss(x):
        return jax.nn.dot_product_attention(x, x * 2, x * 3).sum()

    def lower(function, dtype):
        jax.jit(function).lower(jax.ShapeDtypeStruct((2, 128, 4, 64), dtype))

    for differentiate in (jax.grad, jax.value_and_grad):
        with pytest.warns(RuntimeWarning, match="Optimize the outermost function"):
            lower(differentiate(shp.optimize(loss, target="cuda")), jnp.bfloat16)
    with warnings.catch_warnings(action="error"):
        lower(jax.value_and_grad(shp.optimize(loss, target="cuda:sm_75")), jnp.bfloat16)
        lower(shp.optimize(jax.grad(loss), target="cuda"), jnp.bfloat16)


def test_an_outer_grad_warns_if_it_can_t_be_ruled_out():
    fast = shp.optimize(lambda x: jax.lax.psum(jnp.tan(x), "i"), pipeline="sine-to-cosine")
    with pytest.warns(RuntimeWarning, match="Optimize the outermost function"):
        jax.jit(jax.vmap(jax.grad(fast), axis_name="i")).lower(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": "simplfy"}, "did you mean 'simplify'"),
        ({"require": ["simplfy"]}, "did you mean 'simplify'"),
        ({"target": "tpu"}, "unknown target"),
    ],
)
def test_bad_options_fail_at_once(options, message):
    with pytest.raises(shp.Error, match=message):
        shp.optimize(jnp.sin, **options)


_DISTRIBUTED = """
import sys
import jax, numpy as np
import stablehlo_passes as shp

@shp.optimize(target="cuda", require=["simplify"], fallback=False)
def column_sums(x):
    return x.T.T.sum(0), 2 * x

jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]),
                           coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}")
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
whole = np.arange(8.0, dtype=np.float32).reshape(4, 2)
x = jax.make_array_from_callback(whole.shape, rows, whole.__getitem__)
print(column_sums(x)[0].addressable_data(0), column_sums.check(x))
"""


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _DISTRIBUTED, port, index],
            env={**environment, "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in "01"
    ]
    try:
        for process in processes:
            assert "[12. 16.] the results are identical" in process.communicate(timeout=120)[0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.gpu
def test_on_a_gpu_the_target_is_that_gpu_and_large_results_are_judged_there(tmp_path):
    x = jax.random.normal(jax.random.key(0), (4096, 1024), jnp.bfloat16)
    weights = jax.random.normal(jax.random.key(1), (1024, 50257), jnp.bfloat16)
    fast = shp.optimize(jnp.dot, require=["pad-for-tensor-cores"], fallback=False)
    assert fast.report(x, weights).target.startswith("cuda:sm_")
    assert fast.check(x, weights).agrees
    with pytest.raises(shp.Error, match="more precise run"):
        shp.optimize(lambda x, w: jnp.sin(x) @ w, pipeline="sine-to-cosine").check(x, weights)

    path = tmp_path / "sine.mlir"
    path.write_text(jax.jit(jnp.sin).lower(X).as_text())
    assert [main(["check", str(path), "-p", p]) for p in ("default", "sine-to-cosine")] == [0, 1]


def test_a_result_that_is_no_array_is_blamed_on_the_function():
    def model(x):
        return x, "text"

    with pytest.raises(TypeError, match=r"function model at .* not a valid JAX type"):
        shp.optimize(model)(1.0)
