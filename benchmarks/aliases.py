"""Types that the benchmark's modules share."""

from collections.abc import Callable
from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""A pytree of arrays."""

Variables: TypeAlias = dict[str, Tree]
"""A Flax model's collections, such as `params`."""

Function: TypeAlias = Callable[..., Tree]
"""What `jax.jit` takes."""

Program: TypeAlias = tuple[Function, tuple[Tree, ...]]
"""A function and its arguments."""

Rewritten: TypeAlias = tuple[Function, Variables]
"""The `apply` and the variables of a hand-tuned model."""

Call: TypeAlias = Callable[[], Tree]
"""Runs a program once, and gives something that `jax.block_until_ready` can wait for."""
