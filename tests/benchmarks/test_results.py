import json

import pytest

from benchmarks import results
from tests.benchmarks.documents import document, row


def saved(folder, content):
    file = folder / "results.json"
    file.write_text(json.dumps(content))
    return str(file)


def test_the_mean_is_geometric_and_of_optimize():
    summary = results.summary(document(a=row(ours=100), b=row(ours=25, frozen=1)))
    assert "2.00x (geometric mean of 2 rows)" in summary
    assert "No row is under 0.98x of jax.jit, or under 97% of the speed by hand." in summary


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"stock": 98, "ours": 100, "by_hand": 97}, []),
        ({"stock": 97.9, "ours": 100}, ["optimize runs at 0.979x of jax.jit"]),
        ({"ours": 100, "by_hand": 96.9}, ["optimize runs at 96.9% of the speed by hand"]),
        ({"ours": 80, "frozen": 40, "by_hand": 40}, []),
        ({"ours": 40, "frozen": 80, "by_hand": 40}, ["freeze runs at 50.0% of the speed by hand"]),
        ({"ours": 200, "frozen": 50}, ["optimize runs at 0.500x of jax.jit"]),
        ({"ours": 50, "frozen": 200}, ["freeze runs at 0.500x of jax.jit"]),
    ],
)
def test_shortfalls(times, expected):
    assert list(results.shortfalls(row(**times))) == expected


def test_a_fast_row_with_wrong_results_is_named():
    wrong = row()
    wrong["optimize"]["agrees"] = False
    assert "- a: the results of optimize differ" in results.summary(document(a=wrong))


def test_slow_rows_are_named_under_the_table(tmp_path, capsys):
    with_torch = row() | {"torch.compile": {"ms": 25, "spread": 0.0}}
    content = document(a=row(ours=200), b=with_torch, c=row(by_hand=25))
    assert results.main([saved(tmp_path, content)]) == 0
    out = capsys.readouterr().out
    assert out.startswith(results.table(content))
    assert "|  | torch.compile | 25.00 | ±0.0% | 4.00 |  |  |  |" in out
    assert out.splitlines()[-2:] == [
        "- a: optimize runs at 0.500x of jax.jit",
        "- c: optimize runs at 50.0% of the speed by hand",
    ]


def test_a_file_without_rows_has_no_mean_and_no_chart(tmp_path, capsys):
    assert results.main([saved(tmp_path, document()), "--chart", str(tmp_path / "c.svg")]) == 2
    out, err = capsys.readouterr()
    assert "No row has been measured." in out
    assert "there are no rows to chart" in err


def test_a_bad_file_gets_a_message(tmp_path, capsys):
    assert results.main([str(tmp_path / "absent.json")]) == 2
    assert "absent.json: error: can't read the file" in capsys.readouterr().err
    assert results.main([saved(tmp_path, document(a=row(ours=0)))]) == 2
    assert "results.json: error: the file is damaged" in capsys.readouterr().err
