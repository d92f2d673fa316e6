import jax
import pytest

from benchmarks.workloads import IN_F32, WORKLOADS
from tests.support import relative_error

pytestmark = pytest.mark.slow

# Only the forward pass is compared, at a tiny size, and there these rows repeat another.
REPEATS = ("gpt2-train", "bert-padded-train")
ROWS = [name for name in WORKLOADS if not name.startswith(REPEATS) and name not in IN_F32]


@pytest.mark.parametrize("name", ROWS)
def test_a_hand_rewrite_computes_what_its_model_does(name):
    workload = WORKLOADS[name](tiny=True)
    apply, variables = workload.rewrite_by_hand(workload.model, workload.variables)
    by_hand = jax.jit(apply)(variables, *workload.inputs)
    stock = jax.jit(workload.model.apply)(workload.variables, *workload.inputs)
    assert relative_error(by_hand, stock) < 2e-2
