"""`rewrite`: a module in, a rewritten module and a report out."""

import re
from functools import cached_property
from typing import Any

from jax.export import Exported

from stablehlo_passes.errors import InputError
from stablehlo_passes.framework.report import Report
from stablehlo_passes.io import writing
from stablehlo_passes.runtime.loading import Loaded, load
from stablehlo_passes.runtime.session import Session


class Rewritten:
    """The result of `rewrite`."""

    def __init__(self, loaded: Loaded, report: Report) -> None:
        self._loaded = loaded
        self.report = report

    @property
    def module(self) -> Any:
        """A `jaxlib.mlir.ir.Module`, in a context of its own."""
        return self._loaded.module.raw

    @cached_property
    def text(self) -> str:
        return writing.to_text(self._loaded.module)

    @cached_property
    def exported(self) -> Exported:
        """The `Exported` that was given, with its module and its gradient's rewritten."""
        if self._loaded.exported is None:
            raise InputError("`exported` is there only when `rewrite` was given an Exported")
        pipeline, target = self.report.pipeline, self.report.target
        if self.report.is_target_assumed:  # It must not pass for a stated one.
            target = re.sub(r":sm_\d+", "", target)
        return self._loaded.to_exported(lambda vjp: rewrite(vjp, pipeline, target=target).exported)


def rewrite(module: Any, pipeline: str = "default", *, target: str | None = None) -> Rewritten:
    """Run a pipeline on a copy of a module.

    That is text, bytecode, a portable artifact, an `ir.Module`, a `Lowered` of JAX, NNX or
    Equinox, or an `Exported`, serialized or not.
    """
    loaded = load(module)
    session = Session(pipeline, loaded.target(target))
    report = session.rewrite(lambda: load(module).module, loaded.module).report
    return Rewritten(loaded, report)
