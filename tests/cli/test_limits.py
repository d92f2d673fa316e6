"""Inputs that crash or hang the raw bindings are refused, and those within the limits work."""

import pytest
from jaxlib.mlir import ir as mlir

from stablehlo_passes.io import reading, writing
from stablehlo_passes.ir.graph import Module

pytestmark = pytest.mark.each_jax

T = "tensor<i32>"


def function(body, name="main", result="%x"):
    return f"func.func @{name}(%x: {T}) -> {T} {{\n{body}\nreturn {result} : {T}\n}}\n"


def nested_regions(depth):
    opening = "".join(f'%v{level} = "stablehlo.case"(%x) ({{\n' for level in range(depth))
    closing = f"stablehlo.return %x : {T}\n}}) : ({T}) -> {T}\n"
    return function(opening + closing * depth, result="%v0")


def nested_brackets(depth):
    return f"module attributes {{my.list = {'[' * depth}{']' * depth}}} {{}}"


def aliases(first, step, depth):
    lines = [f"#a{level + 1} = {step.replace('#', f'#a{level}')}" for level in range(depth)]
    return "\n".join([f"#a0 = {first}", *lines, ""])


def locations(depth, step='loc(callsite(# at "f.py":2:2))'):
    body = f"%0 = stablehlo.negate %x : {T} loc(#a{depth})"
    return aliases('loc("f.py":1:1)', step, depth) + function(body, result="%0")


def attributes(depth, step="[#]"):
    return aliases("[]", step, depth) + f"module attributes {{my.list = #a{depth}}} {{}}"


def calls(depth, each):
    def caller(level):
        lines = [f"%{n} = call @f{level + 1}(%x) : ({T}) -> {T}" for n in range(each)]
        return function("\n".join(lines), f"f{level}" if level else "main", "%0")

    return "".join(map(caller, range(depth))) + function("", f"f{depth}")


def calls_in_regions(depth):
    def caller(level):
        call = f"%0 = func.call @f{level + 1}(%x) : ({T}) -> {T}\nstablehlo.return %0"
        text = nested_regions(50).replace("stablehlo.return %x", call, 1)
        return text.replace("@main", f"@f{level}") if level else text

    return "".join(map(caller, range(depth))) + function("", f"f{depth}")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested_regions(3000), "nested over"),
        (lambda: nested_regions(110), "regions are nested over 100 deep"),
        (lambda: nested_brackets(6000), "brackets are nested over 1,000 deep"),
        (lambda: "// A comment.\r" + nested_brackets(6000), "brackets are nested over"),
        (lambda: locations(25_000), "locations are nested over 5,000 deep"),
        (lambda: locations(60, "loc(callsite(# at #))"), "stands for over 100,000 locations"),
        (lambda: attributes(6000), "attributes or types are nested over 1,000 deep"),
        (lambda: attributes(60, "[#, #]"), "stands for over 100,000 attributes"),
        (lambda: calls_in_regions(3), "through calls, regions are nested over 100 deep"),
        (lambda: f"%0 = stablehlo.negate %0 : {T}", "before it is defined"),
        (lambda: f'%0 = "my.op"() ({{ "my.end"(%0) : ({T}) -> () }}) : () -> {T}', "before it is"),
        (lambda: calls(25, each=2), "would add over 1,000,000 ops"),
        (lambda: function(f"%0 = call @main(%x) : ({T}) -> {T}"), "@main calls itself"),
    ],
)
def test_beyond_the_limits(refusal, make, message):
    assert message in refusal("opt", "--simplify", stdin=make())
    assert message in refusal("run", "-p", "", stdin=make())


def test_deep_calls_are_not_given_to_xla(refusal):
    assert "calls are nested over 1,000 deep" in refusal("run", stdin=calls(1100, each=1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested_regions(150), "regions are nested over 100"),
        (f"%0 = stablehlo.negate %0 : {T}", "before it is defined"),
    ],
    ids=["regions", "cycle"],
)
def test_bytecode_has_the_same_limits(refusal, text, message):
    unchecked = Module(mlir.Module.parse(text, reading.new_context()))
    assert message in refusal("opt", stdin=writing.to_bytecode(unchecked))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested_regions(100),
        lambda: calls_in_regions(2),
        lambda: nested_brackets(990),
        lambda: locations(4990),
        lambda: attributes(990),
        lambda: f'// {"{" * 2000}\nmodule attributes {{my.text = "{"[" * 2000}"}} {{}}',
    ],
)
def test_within_the_limits(command, make):
    flags = ["--default", "--target=cuda", "--mlir-print-debuginfo"]
    status, out, err = command("opt", *flags, stdin=make())
    assert (status, err) == (0, "") and "module" in out
