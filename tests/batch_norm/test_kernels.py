"""cuDNN's kernels against their expansions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stablehlo_passes as shp
from tests.batch_norm import modules
from tests.support import relative_error, run

pytestmark = pytest.mark.gpu

TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}


def kernel_and_expansion(text, arguments):
    lowered = shp.rewrite(text, "cudnn-batch-norm", target="cuda").text
    assert "stablehlo.batch_norm" not in lowered
    expanded = shp.rewrite(lowered, "expand-cudnn-calls").text
    return run(lowered, *arguments, platform="cuda"), run(expanded, *arguments)


def assert_agree(text, arguments, tolerance):
    actual, expected = kernel_and_expansion(text, arguments)
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("activation", ["none", "relu", "add_relu"])
def test_training_and_gradient(activation, dtype):
    case = (4, 5, 7, 24), 3, dtype
    text = modules.training_step(*case, activation)
    assert_agree(text, modules.training_arguments(*case), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_given_statistics(dtype):
    case = (4, 12, 5, 7), 1, dtype
    assert_agree(modules.frozen_step(*case), modules.frozen_arguments(*case), TOLERANCES[dtype])


@pytest.mark.parametrize(("shape", "axis"), [((65540, 4), 1), ((3, 8), 1), ((2, 3, 70, 4, 5), 2)])
def test_awkward_shapes(shape, axis):
    case = shape, axis, "f32"
    assert_agree(modules.training_step(*case), modules.training_arguments(*case), 1e-4)


@pytest.mark.parametrize(("spread", "mean"), [(1e-6, 0), (1, 4096)])
def test_the_variance_is_accurate(spread, mean):
    case = (4, 5, 7, 24), 3, "f32"
    x, *rest = modules.training_arguments(*case)
    x = x * np.float32(spread) + np.float32(mean)
    results, _ = kernel_and_expansion(modules.training_step(*case), [x, *rest])
    assert relative_error(results[2], x.astype(np.float64).var((0, 1, 2))) < 1e-3


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_nan_stays_and_infinity_is_at_most_clipped(dtype):
    case = (4, 5, 7, 24), 3, dtype
    x, residual, dout, scale, offset = modules.training_arguments(*case)
    x[0, 0, 0, 0] = residual[0, 0, 0, 1] = np.nan
    residual[0, 0, 0, 2] = np.inf
    residual[0, 0, 0, 3], dout[0, 0, 0, 3] = -100, np.nan  # The ReLU blocks this one.
    text = modules.training_step(*case, "add_relu")
    actual, expected = kernel_and_expansion(text, [x, residual, dout, scale, offset])

    def is_at_the_limit(values):
        return np.abs(values.astype(np.float32)) >= np.finfo(np.float32).max

    differing = [
        (index, test.__name__, np.argwhere(test(a) != test(e))[:3].tolist())
        for index, (a, e) in enumerate(zip(actual, expected, strict=True))
        for test in (np.isnan, is_at_the_limit)
        if (test(a) != test(e)).any()
    ]
    assert not differing


def test_threads_share_a_plan():
    case = (8, 9, 9, 16), 3, "f32"
    text = shp.rewrite(modules.training_step(*case), "cudnn-batch-norm", target="cuda").text
    x, *rest = modules.training_arguments(*case)

    def mean_after_shift(shift):
        return run(text, x + np.float32(shift), *rest, platform="cuda")[1]

    with ThreadPoolExecutor(4) as pool:
        for shift, mean in enumerate(pool.map(mean_after_shift, range(8))):
            np.testing.assert_allclose(mean, x.mean((0, 1, 2)) + shift, atol=1e-5)


def test_a_failure_names_the_call():
    case = (4, 8), 1, "f32"
    text = shp.rewrite(modules.training_step(*case), "cudnn-batch-norm", target="cuda").text
    text = text.replace("version = 1 ", "version = 99 ")
    with pytest.raises(Exception, match=r"cudnn_batch_norm_training failed: .*version is 99"):
        run(text, *modules.training_arguments(*case), platform="cuda")
