"""Every use of JAX's private modules, with the differences between its versions smoothed over."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import api_util, checkify, config, core, linear_util, sharding_impls
from jax._src.interpreters import ad, batching, mlir, partial_eval, pxla
from jax._src.state import types as state_types
from jax.experimental import jet
from jax.experimental.key_reuse._core import key_reuse_signatures
from jax.export import Exported
from jax.extend.core import ClosedJaxpr, Primitive, primitives

from stablehlo_passes.errors import Error

_TRACEBACK_FRAMES = 64
"""JAX keeps ten, which Flax's own frames can fill."""
_EMBEDDED_BYTES = 256 << 20

SUPPORTED_VERSIONS = "0.10.2", "0.12.1"
"""The first and the last, as in pyproject.toml."""
_COMPUTATION_PARAMETERS = """
    name hlo const_args donated_invars platforms compiler_options_kvs device_assignment compile_args
"""

_CALLS = ("checkpoint", "jit", "remat2", "scan", "shard_map")
_LAYOUT_PRIMITIVES = ("layout_constraint", "relayout")

eval_jaxpr = core.eval_jaxpr
# From jax 0.12 a type has a layout as well as a sharding.
_constrain_to_type = getattr(mlir, "lower_with_explicit_types", mlir.lower_with_sharding_in_types)


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad`, `vmap` or another transformation."""
    return not core.trace_state_clean()


@contextlib.contextmanager
def outside_traces_and_meshes() -> Iterator[None]:
    with core.eval_context(), jax.set_mesh(None):
        yield


@contextlib.contextmanager
def staging_as_given() -> Iterator[None]:
    """Ops are traced even if their operands are known, and 64-bit types are not narrowed."""
    with config.eager_constant_folding(False), jax.enable_x64(True):
        yield


def with_result_layouts(jaxpr: Any, results: Sequence[Any]) -> list[Any]:
    """Repeat, on the results of a call of a closed jaxpr, the layout constraints that it ends with.

    `jax.jit` takes a result's layout from the equation that gives it, and looks into no call.
    """
    constraints = {
        equation.outvars[0]: equation
        for equation in jaxpr.jaxpr.eqns
        if equation.primitive.name in _LAYOUT_PRIMITIVES
        or (equation.primitive is primitives.sharding_constraint_p and equation.params["layout"])
    }

    def constrained(atom: Any, result: Any) -> Any:
        if isinstance(atom, core.Literal) or atom not in constraints:
            return result
        return constraints[atom].primitive.bind(result, **constraints[atom].params)

    return list(map(constrained, jaxpr.jaxpr.outvars, results))


def obstacle(jaxpr: Any) -> str | None:
    """Why a closed jaxpr can't be held by a primitive, if it can't."""
    variables = (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars, *jaxpr.jaxpr.outvars)
    avals = [variable.aval for variable in variables]
    has_refs = any(isinstance(aval, state_types.AbstractRef) for aval in avals)
    if has_refs or core.internal_mutable_array_effect in jaxpr.effects:
        return "the function uses mutable arrays (jax.Ref)"
    if not all(isinstance(aval, core.ShapedArray | core.AbstractToken) for aval in avals):
        return "the function takes or gives a value of a custom JAX type"
    return None


def transpose(function: Callable[..., Any], avals: Sequence[Any], cotangents: Any) -> list[Any]:
    """`jax.linear_transpose`, which before jax 0.12 wants a cotangent to have its result's type.

    The cotangent of an unreduced result is reduced, and the other way round.
    """
    debug_info = api_util.debug_info("transpose", function, avals, {})
    jaxpr, _, constants = partial_eval.trace_to_jaxpr_nounits(
        linear_util.wrap_init(function, debug_info=debug_info),
        [partial_eval.PartialVal.unknown(aval) for aval in avals],
        instantiate=True,
    )
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    unknowns = [ad.UndefinedPrimal(aval.to_ct_aval()) for aval in avals]
    found = ad.backward_pass(jaxpr, True, constants, unknowns, cotangents)
    return [ad.instantiate_zeros(cotangent) for cotangent in found]


def register_call_rules(primitive: Primitive) -> None:
    """The rules that a primitive needs to act as a call of its parameter `jaxpr`."""

    def to_lojax(*values: Any, jaxpr: Any, **params: Any) -> Any:
        """From jax 0.12, an unreduced array is lowered to a plain one with an axis of terms."""
        count = len(jaxpr.in_avals)
        pairs = zip(jaxpr.in_avals, values[:count], strict=True)
        plain = [part for aval, x in pairs for part in aval.lower_val(x)]
        lowered = partial_eval.lower_jaxpr2(jaxpr)
        results = primitive.bind(*plain, *values[count:], jaxpr=lowered, **params)
        return partial_eval.raise_lo_outs(jaxpr.out_avals, results)

    primitive.is_effectful = lambda params: bool(params["jaxpr"].effects)
    primitive.is_high = lambda *_, jaxpr, **__: jaxpr.jaxpr.is_high
    primitive.to_lojax = to_lojax
    key_reuse_signatures[primitive] = key_reuse_signatures[primitives.jit_p]


def register_transformation_rules(primitive: Primitive) -> None:
    """Batching, `checkify`, `jet` and the removal of dead code, for such a call."""

    def batch(axis: Any, values: Any, dims: Any, *, jaxpr: Any, **params: Any) -> Any:
        batched, result_dims = batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
        return primitive.bind(*values, jaxpr=batched, **params), result_dims

    def check(*arguments: Any, jaxpr: Any, **_: Any) -> Any:
        first_value = len(arguments) - len(jaxpr.in_avals)
        *context, error, enabled = arguments[:first_value]
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *arguments[first_value:])

    def expand_series(primals: Any, series: Any, *, jaxpr: Any, **_: Any) -> Any:
        return jet.jet(core.jaxpr_as_fun(jaxpr), primals, series, factorial_scaled=False)

    jet_rules: dict[Primitive, Any] = jet.jet_rules
    jet_rules[primitive] = expand_series
    batching.fancy_primitive_batchers[primitive] = batch
    checkify.error_checks[primitive] = check
    partial_eval.dce_rules[primitive] = _remove_dead_code


def register_sparse_rule(primitive: Primitive) -> None:
    """For `sparsify`, once the program has imported it, which is too slow to do for everyone."""
    if transform := sys.modules.get("jax.experimental.sparse.transform"):

        def evaluate(environment: Any, *values: Any, jaxpr: Any, **_: Any) -> Any:
            return transform.eval_sparse(jaxpr.jaxpr, jaxpr.consts, values, environment)

        transform.sparse_rules_bcoo.setdefault(primitive, evaluate)


def _remove_dead_code(used_results: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    *live_operands, equation = rest
    if not any(used_results) and not partial_eval.has_effects(equation, *live_operands):
        return [False] * len(equation.invars), None
    closed = equation.params["jaxpr"]
    live, used_operands = partial_eval.dce_jaxpr(closed.jaxpr, used_results)
    return used_operands, equation.replace(
        invars=[x for x, used in zip(equation.invars, used_operands, strict=True) if used],
        outvars=[x for x, used in zip(equation.outvars, used_results, strict=True) if used],
        params={**equation.params, "jaxpr": ClosedJaxpr(live, closed.consts)},
        effects=live.effects,
    )


def origin(value: Any) -> Any:
    """The value that a tracer stands for, if it was only passed through `jit`, `scan` and so on."""
    if not isinstance(value, partial_eval.DynamicJaxprTracer):
        return value
    while equation := value.parent:
        position = _forwarded_operand(equation, equation.outvars.index(value.val))
        if position is None:
            break
        value = equation.in_tracers[position]
    # A trace has a tracer of its own for each value that the function closes over.
    closed_over = value._trace.frame.constvar_to_val
    return closed_over.get(value.val, value) if isinstance(value.val, core.Var) else value


def _forwarded_operand(equation: Any, result: int) -> int | None:
    """The position of the operand that a call gives back as that result, if it does."""
    if equation.primitive.name not in _CALLS:
        return None
    body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
    atom = body.outvars[result]
    for inner in reversed(body.eqns):
        if any(atom is x for x in inner.outvars):
            position = _forwarded_operand(inner, inner.outvars.index(atom))
            if position is None:
                return None
            atom = inner.invars[position]
    return next((index for index, x in enumerate(body.invars) if x is atom), None)


def with_gradient(exported: Exported, gradient: Callable[[], Exported] | None) -> Exported:
    return dataclasses.replace(exported, _get_vjp=(lambda _: gradient()) if gradient else None)


def first_in_job(key: str, value: str) -> str:
    """The first value that any process of the job gave for this key. It waits for none of them."""
    from jax._src.distributed import global_state

    if (client := global_state.client) is None:
        return value
    try:
        client.key_value_set(key, value)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        return str(client.key_value_try_get(key))
    return value


def _to_embed(arrays: Sequence[Any]) -> set[int]:
    """The `id`s of the smallest, as far as there is room, leaving out any that is sharded."""
    embedded, room = set(), _EMBEDDED_BYTES
    for array in sorted(arrays, key=lambda array: array.nbytes):
        if getattr(array, "is_fully_replicated", True) and (room := room - array.nbytes) >= 0:
            embedded.add(id(array))
    return embedded


def dispatch_key(name: str) -> Any:
    """A setting, None at first, that JAX adds to the key under which it keeps a call's executable.

    Unlike one from `jax.make_user_context`, it is not in the keys of traces and lowerings.
    """
    return config.config_ext.Config(name, None, include_in_jit_key=True)


class Program:
    """A whole program that JAX has lowered, and is asked to compile."""

    def __init__(self, computation: Any, compiler_options: Mapping[str, object] | None) -> None:
        self.identity = computation
        """The same object for as long as JAX keeps the lowering."""
        self.name: str = computation._name
        self.module = computation._hlo
        self.platforms: tuple[str, ...] = tuple(computation._platforms)
        self.compiler_options = dict(computation._compiler_options_kvs) | dict(
            compiler_options or {}
        )

    @property
    def device(self) -> Any:
        """One of the devices that will run it, if JAX tells."""
        devices = self.identity._device_list
        return devices[0] if devices else None

    def static_module(self) -> Any:
        """A call of an `Exported` with symbolic shapes keeps them until it is compiled."""
        state = self.identity.compile_args["shape_poly_state"]
        is_symbolic = state is not None and state.uses_dim_vars
        return mlir.refine_polymorphic_shapes(self.module) if is_symbolic else self.module

    def constants(self) -> dict[int, Any]:
        """The closed-over arrays that passes may read, by their places among `main`'s arguments."""
        details, arrays = self.identity.compile_args, self.identity.const_args
        tokens, embedded = len(details["ordered_effects"]), _to_embed(arrays)
        # A random key is no array of numbers, and is cheap to pass.
        return {
            tokens + index: array
            for index, (array, aval) in enumerate(
                zip(arrays, details["global_in_avals"], strict=False)
            )
            if id(array) in embedded
            and isinstance(aval.dtype, np.dtype)
            and array.dtype == aval.dtype
        }

    def with_module(self, module: Any) -> "Program":
        """Another program, so that JAX's own never holds a rewritten executable."""
        twin = copy.copy(self.identity)
        twin._hlo, twin._executable = module, None
        return Program(twin, None)


def intercept_compilation(substitute: Callable[[Program], Program]) -> None:
    """From now on, JAX compiles what `substitute` gives. JAX has no public hook for that."""
    _intercept(_known_computation_class(), substitute)


@functools.cache
def _intercept(computation_class: Any, substitute: Callable[[Program], Program]) -> None:
    compile_as_it_is = computation_class.compile

    @functools.wraps(compile_as_it_is)
    def compile(computation: Any, compiler_options: Any = None, **settings: Any) -> Any:
        chosen = substitute(Program(computation, compiler_options))
        return compile_as_it_is(chosen.identity, compiler_options, **settings)

    computation_class.compile = compile


def _known_computation_class() -> Any:
    """Another version of JAX might compile by another path, or cache what `enable` must not."""
    first, last = (tuple(map(int, version.split("."))) for version in SUPPORTED_VERSIONS)
    cls: Any = getattr(pxla, "MeshComputation", None)
    is_alike = (
        hasattr(cls, "compile")
        and list(inspect.signature(cls).parameters) == _COMPUTATION_PARAMETERS.split()
    )
    if not is_alike or not first <= jax.__version_info__[:3] <= last:
        raise Error(
            f"enable does not know how jax {jax.__version__} compiles a program: it works with "
            f"jax {' to '.join(SUPPORTED_VERSIONS)}. Install one of those, or a later "
            "stablehlo-passes"
        )
    return cls


class Lowering:
    """The lowering of one call of a closed jaxpr, as a function in a module of its own."""

    def __init__(self, rule_context: Any, jaxpr: Any, arguments: Sequence[Any]) -> None:
        self._rule = rule_context
        self._host = rule_context.module_context
        self._jaxpr = jaxpr
        self._effects = list(rule_context.tokens_in.effects())
        self._hoisted = self._hoisted_constants()
        tokens = [rule_context.tokens_in.get(effect) for effect in self._effects]
        groups = (rule_context.dim_var_values, tokens, self._hoisted.values(), arguments)
        self.operands, self._grouping = jax.tree.flatten([list(group) for group in groups])

    @property
    def host_module(self) -> Any:
        return self._host.module

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(self._rule.platforms or self._host.platforms)

    @property
    def device(self) -> Any:
        """One of the devices that will run the module, if JAX tells."""
        devices = getattr(self._host.axis_context, "device_assignment", None)
        return devices[0] if devices else None

    @property
    def partitions(self) -> int:
        """The devices over which XLA will partition the call. `shard_map`'s axes don't count."""
        axes = self._host.axis_context
        if isinstance(axes, sharding_impls.SPMDAxisContext):
            sizes = axes.mesh.shape
            return math.prod(size for name, size in sizes.items() if name not in axes.manual_axes)
        return int(axes.num_devices)

    def _hoisted_constants(self) -> dict[Any, Any]:
        """jax 0.12 passes closed-over arrays as arguments. Passes need the values of small ones."""
        embedded = _to_embed([array for array, _ in core.jaxpr_const_args(self._jaxpr.jaxpr)])
        return {key: x for key, x in self._rule.const_lowering.items() if key not in embedded}

    def emit(self, module: Any, operands: list[Any]) -> list[Any]:
        """Lower the jaxpr at the insertion point, with the functions that it needs in `module`."""
        dimensions, tokens, hoisted, arguments = self._grouping.unflatten(operands)
        constants = dict(zip(self._hoisted, hoisted, strict=True))
        with config.traceback_in_locations_limit(_TRACEBACK_FRAMES):
            context = self._host.replace(
                module=module,
                ip=None,
                symbol_table=None,
                lowering_cache=None,
                cached_primitive_lowerings=None,
                traceback_caches=None,
            )
        closed_over = [
            mlir.ir_constant(array, const_lowering=constants, aval=variable.aval)
            for array, variable in zip(self._jaxpr.consts, self._jaxpr.jaxpr.constvars, strict=True)
        ]
        results, tokens_out = mlir.jaxpr_subcomp(
            context,
            self._jaxpr.jaxpr,
            self._rule.name_stack,
            mlir.TokenSet(dict(zip(self._effects, tokens, strict=True))),
            closed_over,
            *arguments,
            dim_var_values=dimensions,
            const_lowering=constants,
            outer_traceback=self._rule.traceback,
        )
        return [*map(tokens_out.get, self._effects), *results]

    def merge(self, module: Any) -> str:
        """Move a module's functions into the host. Gives the new name of `main`."""
        host = self._host
        return str(mlir.merge_mlir_modules(host.module, "optimized", module, host.symbol_table))

    def finish(self, results: list[Any]) -> list[Any]:
        """Take the tokens off the results of the call, and constrain the others to their types."""
        count = len(self._effects)
        tokens = dict(zip(self._effects, results[:count], strict=True))
        self._rule.set_tokens_out(mlir.TokenSet(tokens))
        return [
            _constrain_to_type(self._rule, x, aval) if isinstance(aval, core.ShapedArray) else x
            for x, aval in zip(results[count:], self._rule.avals_out, strict=True)
        ]
