import pytest
from torch import nn

import unalike

CODE = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 5), nn.Linear(5, 3))
    def forward(self, x):
        return self[1](self[0](x).relu())
"""


def test_predict_refuses_code_that_computes_something_else(go, clouds, tmp_path):
    file, x = tmp_path / "nets.py", clouds()["c1"]["test"][0]
    file.write_text(CODE)
    run = go(clouds(), model=f"{file}:Net", method="fedper")
    file.write_text(CODE + "\n# Only a comment.")
    assert len(unalike.predict(run.path, x, "c1")) == len(x)
    file.write_text(CODE.replace("relu", "tanh"))
    with pytest.raises(unalike.InputError, match="other scores"):
        unalike.predict(run.path, x, "c1")


def test_a_model_that_is_always_random_has_no_witness_and_predicts(go, clouds):
    class Sampling(nn.Linear):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x))

    run, x = go(clouds(), model=Sampling(6, 3)), clouds()["c1"]["test"][0]
    assert len(unalike.predict(run.path, x, "c1", model=Sampling(6, 3))) == len(x)


def test_predictions_never_replace_the_runs_own_files(go, clouds):
    run = go(clouds())
    with pytest.raises(unalike.InputError, match="own files"):
        unalike.predict(run.path, clouds()["c1"]["test"][0], "c1", out=run.path / "results.json")
