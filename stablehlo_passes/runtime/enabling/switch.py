"""`enable`, and which one is in force for a thread.

JAX's dispatch keeps the executable of each call, under a key that here holds two more values: one
that is new after every switch, and one that tells apart threads with different settings. Its deeper
caches, of traces, lowerings and executables, never get a rewritten program. So a switch leaves
nothing stale, even during another thread's compilation, and makes JAX repeat no work.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Self

from stablehlo_passes.errors import InputError
from stablehlo_passes.framework.report import Report
from stablehlo_passes.runtime import jax_internals
from stablehlo_passes.runtime.enabling.programs import ProgramRewriter
from stablehlo_passes.runtime.jax_internals import Program
from stablehlo_passes.runtime.policy import Policy

_SUSPENDED = -1

_lock = threading.RLock()
_serials = itertools.count(1)
_last_switch = jax_internals.dispatch_key("stablehlo_passes_switch")
_thread = jax_internals.dispatch_key("stablehlo_passes_thread")
"""A serial number in a thread that has called `enable`, and otherwise None or `_SUSPENDED`."""
_active: list["Enabled"] = []


class Enabled:
    """What `enable` gives. It is in force until `disable`, or the end of its `with` block."""

    def __init__(self, policy: Policy, on_report: Callable[[Report], None] | None = None) -> None:
        self.reports: list[Report] = []
        """One for each program, in the order in which they were first used."""
        self._on_report = on_report
        self._rewriter = ProgramRewriter(policy, self._record)
        self._owner: int | None = None
        self._switch_on()

    def disable(self) -> None:
        """Whichever `enable` was in force before this one is so again."""
        with _lock:
            if self in _active:
                _active.remove(self)
                _last_switch.set_global(next(_serials))

    def __enter__(self) -> Self:
        self._switch_on()
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __repr__(self) -> str:
        state = "on" if self in _active else "off"
        return f"<enable of {self._rewriter.pipeline!r}, {state}, {len(self.reports)} report(s)>"

    def _switch_on(self) -> None:
        if jax_internals.is_tracing():
            raise InputError(
                "enable acts when a whole program is compiled, so it can't start inside jit, grad "
                "or vmap: call it outside, or use optimize for one function"
            )
        with _lock:
            jax_internals.intercept_compilation(_substitute)
            if self not in _active:
                if _thread.value is None:
                    _thread.set_local(next(_serials))
                self._owner = _thread.value
                _active.append(self)
                _last_switch.set_global(next(_serials))

    def _record(self, report: Report) -> None:
        self.reports.append(report)
        if self._on_report:
            self._on_report(report)


def enable(
    pipeline: str = "default",
    *,
    target: str | None = None,
    tune: bool = False,
    fallback: bool = True,
    trial: bool = True,
) -> Enabled:
    """From now on, rewrite every program that JAX compiles, whoever called `jit`.

    The options are those of `optimize`. It holds for the whole process, with or without `with`.
    Of several, a thread uses the latest of its own, or else the latest of all.
    """
    if callable(pipeline):
        raise InputError("enable takes no function: call enable(), or use optimize(function)")
    return Enabled(Policy(pipeline, target, (), fallback, tune, trial=trial))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """In this thread, JAX compiles programs as they are."""
    previous = _thread.swap_local(_SUSPENDED)
    try:
        yield
    finally:
        _thread.set_local(previous)


def _substitute(program: Program) -> Program:
    if _thread.value == _SUSPENDED:
        return program
    with _lock:
        candidates = [x for x in _active if x._owner == _thread.value] or list(_active)
    if not candidates:
        return program
    with suspended():  # Tuning compiles programs of its own.
        return candidates[-1]._rewriter.substitute(program)
