"""Runs the ops of a `RowPlan` on a part of the rows at a time, in plain StableHLO."""
