import random

import pytest

from stablehlo_passes.errors import PipelineError
from stablehlo_passes.framework.target import Target
from stablehlo_passes.pipelines import PASSES, parse
from tests.fake_passes import Crash, Record

CPU, H100 = Target("cpu"), Target("cuda", 90)
pytestmark = pytest.mark.usefixtures("fake_passes")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" ", []),
        ("record , crash", [Record(), Crash()]),
        ("record{}", [Record()]),
        ("record{flag}", [Record(flag=True)]),
        ("record{size = 2, ratio=1e3 flag=False},crash", [Record(size=2, ratio=1000.0), Crash()]),
    ],
)
def test_valid(text, expected):
    assert parse(text, CPU) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("record,", "can't read the pipeline"),
        ("record{size=1", "can't read the pipeline"),
        ("record crash", "can't read the pipeline"),
        ("defualt", "did you mean 'default'"),
        ("crash{x=1}", "there are none"),
        ("record{size=1.5}", "takes an integer, not '1.5'"),
        ("record{size}", "takes an integer"),
        ("record{size=0}", "must be at least 1"),
        ("record{flag=maybe}", "takes true or false"),
        (["record"], "a pipeline is text"),
    ],
)
def test_invalid(text, message):
    with pytest.raises(PipelineError, match=message):
        parse(text, CPU)


def test_named_pipelines():
    assert parse("exact", H100) == [step for step in parse("default", H100) if step.exact]
    assert not any("cudnn" in step.name for step in parse("default", CPU))


def printed(steps):
    return ",".join(map(str, steps))


def test_any_text_is_refused_or_survives_printing():
    words = [*PASSES, "default", "size", "ratio", "flag", "1", "-1", "1e999", "é", "\0", *" ,{}="]
    words += ["record{", "size=", "ratio=", "}"] * 4
    chance, accepted = random.Random(0), 0
    for _ in range(5000):
        try:
            steps = parse("".join(chance.choices(words, k=chance.randint(1, 6))), H100)
        except PipelineError:
            continue
        accepted += 1
        assert printed(parse(printed(steps), H100)) == printed(steps)
    assert accepted > 100
