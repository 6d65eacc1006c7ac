import pytest

from unalike.cli.results import print_newcomer


@pytest.mark.parametrize(
    ("method", "words"), [("fedavg", "starts from fedavg"), ("alone", "trains alone")]
)
def test_a_newcomer_is_told_where_its_model_comes_from(capsys, method, words):
    own = {"method": method, "model": "linear", "parameters": 7, "epochs": 3, "score": None}
    own |= {"rows": {"train": 40}, "cross_validated": {"score": None}}
    print_newcomer({"metric": "auc", "clients": {"east": own}})
    assert capsys.readouterr().out.startswith(f"east {words} (linear), and its 40 rows")
