"""Kinds of ops. A trait is a set of `Op.short_name`s; a pass names the one that it relies on."""

PRODUCTS = frozenset({"convolution", "dot", "dot_general"})

BRANCHES = frozenset({"case", "if"})
CONTROL_FLOW = BRANCHES | {"while"}
BOUNDARIES = CONTROL_FLOW | {"optimization_barrier", "sdy.manual_computation"}
"""They pass values on, and XLA fuses no kernel across them."""

# The rest only move data: each element of the result is an element of an operand.

SHAPE_OPS = frozenset({"broadcast_in_dim", "reshape", "transpose"})
"""They permute, regroup or repeat axes, and keep the order along each."""

VIEWS = SHAPE_OPS | {"sdy.sharding_constraint"}
"""The result is the whole operand, in another shape or on other devices."""

REORDERING = VIEWS | {"reverse"}
"""The result has every element of the operand, and no other."""

SLICING = frozenset({"dynamic_slice", "slice"})
"""The result is a part of the operand."""

JOINING = frozenset({"concatenate", "dynamic_update_slice", "pad"})
"""The result is put together from parts of several operands."""

COPYING = SHAPE_OPS | {"reverse"} | SLICING | JOINING
"""StableHLO's ops that copy whole blocks."""

MOVING = COPYING | {"gather", "select"}
"""The copying ops, and the ops in which a tensor chooses each element's source."""
