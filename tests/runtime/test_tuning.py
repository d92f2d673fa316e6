"""Tuning, with a stopwatch that gives the times that each test dictates."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.errors import InputError
from stablehlo_passes.io import writing
from stablehlo_passes.runtime import timing
from stablehlo_passes.runtime.execution import Program
from stablehlo_passes.runtime.timing import Timing
from stablehlo_passes.runtime.tuning import cache
from tests.support import normal

PAD = "pad-for-tensor-cores"
X, W = normal((64, 250)), normal((250, 64), seed=1)


class Stopwatch:
    """The first of each pair is the rewrite or the new setting; the second is what it must beat."""

    def __init__(self):
        self.challenger, self.holder, self.count = (1.0,), (2.0,), 0

    def __call__(self, calls):
        self.count += 1
        jax.block_until_ready([call() for call in calls.values()])
        return {"challenger": Timing(self.challenger), "holder": Timing(self.holder)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STABLEHLO_PASSES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def stopwatch(monkeypatch):
    monkeypatch.setattr(timing, "time_interleaved", stopwatch := Stopwatch())
    return stopwatch


def tuned(function=jnp.matmul, pipeline=PAD, **options):
    return shp.optimize(function, pipeline=pipeline, tune=True, fallback=False, **options)


def verdicts(report):
    return [entry.message for entry in report.entries if entry.pass_name == "tune"]


def test_a_rewrite_that_wins_is_kept(stopwatch):
    report = tuned().report(X, W)
    assert report.rewrites(PAD)
    assert "the whole pipeline: 1000.000 ms ±0.0% against 2000.000 ms ±0.0%" in verdicts(report)


@pytest.mark.parametrize(
    "times", [(3.0,), (1.99,), (1.0, 1.8, 2.6)], ids=["slower", "level", "noisy"]
)
def test_a_rewrite_that_does_not_clearly_win_is_dropped(stopwatch, times):
    stopwatch.challenger = times
    fast = tuned()
    assert "stablehlo.pad" not in fast.lower(X, W).as_text()
    assert fast.report(X, W).declines("tune")


def test_a_better_multiple_is_chosen(stopwatch):
    x, w = normal((64, 230)), normal((230, 64))
    assert "from 230 to 256" in str(tuned().report(x, w))


def test_a_required_pass_stays(stopwatch):
    stopwatch.challenger = (3.0,)
    assert tuned(require=[PAD]).report(X, W).rewrites(PAD)


def test_a_pipeline_that_changes_the_results_is_dropped(stopwatch, fake_passes):
    fast = tuned(jnp.sin, "sine-to-cosine")
    np.testing.assert_array_equal(fast(X), jnp.sin(X))
    assert "results differ" in verdicts(fast.report(X))[0]


def test_a_program_that_fits_only_when_rewritten_stays_rewritten(stopwatch, monkeypatch):
    compile_program = Program.__init__

    def only_if_padded(self, module, *rest):
        if "stablehlo.pad" not in writing.to_text(module):
            raise InputError("out of memory")
        compile_program(self, module, *rest)

    monkeypatch.setattr(Program, "__init__", only_if_padded)
    report = tuned().report(X, W)
    assert report.rewrites(PAD)
    assert verdicts(report)[-1] == "the whole pipeline could not be confirmed: out of memory"


def test_verdicts_are_cached_by_shape(stopwatch):
    first = tuned().report(X, W)
    measured = stopwatch.count
    second = tuned().report(X, W)
    assert stopwatch.count == measured > 0
    assert verdicts(second) == [f"{message} (cached)" for message in verdicts(first)]
    tuned().report(X[:32], W)
    assert stopwatch.count > measured


def test_tuning_in_a_loop_settles_until_the_verdict_is_deleted(stopwatch, folder):
    traces = []

    def function(x, w):
        traces.append(x.shape)
        return x @ w

    for _ in range(4):
        tuned(function)(X, W)
    assert len(traces) == 2  # Before the verdict was stored, and after.
    measured = stopwatch.count
    [file] = folder.iterdir()
    file.unlink()
    tuned(function)(X, W)
    assert stopwatch.count == 2 * measured


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\x00", b"[]", b'{"version": 1, "pipeline": "gone", "findings": []}', b"[" * 10**5],
    ids=["empty", "binary", "list", "unknown pass", "deep"],
)
def test_a_damaged_file_is_measured_again_and_replaced(stopwatch, folder, damage):
    tuned().report(X, W)
    [file] = folder.iterdir()
    file.write_bytes(damage)
    assert "(cached)" not in str(tuned().report(X, W))
    assert json.loads(file.read_text())["version"] == cache.FORMAT_VERSION


def test_readers_see_whole_files_while_others_write():
    written = [
        cache.TuningResult("simplify", [cache.Finding(True, str(i) * 10**5)], {}) for i in range(4)
    ]

    def write_and_read(verdict):
        cache.store("key", verdict)
        return cache.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(read in written for read in pool.map(write_and_read, written * 10))


def test_a_cache_that_cannot_be_written_is_skipped(stopwatch, folder):
    folder.write_text("a file")
    assert tuned().report(X, W).rewrites(PAD)


def test_donated_arguments_are_consumed_by_the_call_alone(stopwatch):
    fast, x = tuned(lambda x, w: x + (x @ w).sum(), donate_argnums=0), jnp.asarray(X)
    fast.lower(x, W)
    assert stopwatch.count and not x.is_deleted()
    fast(x, W)
    assert x.is_deleted()


def test_side_effects_are_not_repeated(stopwatch):
    seen = []

    def function(x, w):
        jax.debug.callback(seen.append, x[0, 0])
        return x @ w

    fast = tuned(function)
    jax.block_until_ready(fast(X, W))
    jax.effects_barrier()
    assert (len(seen), stopwatch.count) == (1, 0)
    assert "side effect" in verdicts(fast.report(X, W))[0]


def test_one_shard_s_collectives_are_not_run_alone(stopwatch):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    local = tuned(lambda x, w: jax.lax.psum(x @ w, "rows"))
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P()}
    jax.jit(jax.shard_map(local, mesh=mesh, **specs)).lower(X, W)
    assert not stopwatch.count


def test_a_scan_is_tuned_but_a_loop_on_data_is_not(stopwatch):
    def scanned(x, w):
        return jax.lax.scan(lambda y, _: (y + x @ w, None), x[:, :64], length=3)[0]

    def unbounded(x, w):
        return jax.lax.while_loop(lambda y: y[0, 0] < 9, lambda y: y + x @ w, x[:, :64])

    assert "against" in verdicts(tuned(scanned).report(X, W))[0]
    assert "might not end" in verdicts(tuned(unbounded).report(X, W))[0]


def test_several_processes_all_get_the_untuned_program(stopwatch, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    report = tuned().report(X, W)
    assert report.rewrites(PAD) and not stopwatch.count
    assert "several processes" in verdicts(report)[0]


def test_freeze(stopwatch):
    serve = shp.freeze(lambda w, x: x @ w, W, pipeline=PAD, tune=True, fallback=False)
    assert serve.check(X).agrees
    assert verdicts(serve.report(X))


@pytest.mark.parametrize(
    "context",
    [
        lambda: jax.transfer_guard("disallow_explicit"),
        lambda: jax.no_execution(True),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("rows",), devices=jax.devices()[-1:])),
        jax.enable_x64,
    ],
    ids=["transfer_guard", "no_execution", "set_mesh", "enable_x64"],
)
def test_jax_s_contexts_do_not_get_in_the_way(stopwatch, context):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (X, W)]
    with context():
        assert "against" in verdicts(tuned().report(*shapes))[-1]


def test_with_real_times():
    fast = tuned()
    assert fast.check(X, W).agrees
    assert " ms " in verdicts(fast.report(X, W))[0]


def test_calls_take_turns_at_going_first():
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    times = timing.time_interleaved(calls, rounds=3, seconds_per_round=0)
    assert "".join(order) == "aaabbb" + "aabb" + "bbaa" + "aabb"
    assert [len(each.rounds) for each in times.values()] == [3, 3]
