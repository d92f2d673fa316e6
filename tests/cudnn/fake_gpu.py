"""A CPU that plays the GPU in trials, and can be told to refuse calls or to get them wrong."""

from types import SimpleNamespace

import jax

from stablehlo_passes.io import reading, writing
from stablehlo_passes.runtime.first_use import guard, trial
from stablehlo_passes.runtime.first_use.device import Device
from stablehlo_passes.runtime.for_cpu import adapt_for_cpu

_results = {}
"""By the text of the expanded module, so that the tests compile each only once."""


class FakeGpu:
    """`kernel` gets the text of a module with calls and its right results, and gives results."""

    def __init__(self):
        client = SimpleNamespace(platform_version="cuda 13000")
        self.raw = SimpleNamespace(device_kind="NVIDIA H100", client=client)
        self.kernel = lambda text, results: results
        self.tried = []

    def install(self, monkeypatch, cache):
        monkeypatch.setenv("STABLEHLO_PASSES_CACHE", str(cache))
        monkeypatch.setattr(guard, "device_for", lambda *_: self)
        monkeypatch.setattr(trial, "_of_this_process", {})
        return self

    def run(self, module, arguments, target):
        expanded = reading.read(module)
        has_calls = adapt_for_cpu(expanded)
        if (key := writing.to_text(expanded)) not in _results:
            _results[key] = Device(jax.local_devices(backend="cpu")[0]).run(
                expanded, arguments, target
            )
        results = [result.copy() for result in _results[key]]
        if not has_calls:
            return results
        self.tried.append(writing.to_text(module))
        return self.kernel(self.tried[-1], results)

    def restart(self):
        """As in a new process, which knows only what is on disk."""
        trial._of_this_process.clear()
        self.tried.clear()


def raising(message, if_it_has="", error=jax.errors.JaxRuntimeError):
    def kernel(text, results):
        if if_it_has in text:
            raise error(message)
        return results

    return kernel


def changing(index, change):
    def kernel(text, results):
        results[index] = change(results[index].astype("float32"))
        return results

    return kernel
