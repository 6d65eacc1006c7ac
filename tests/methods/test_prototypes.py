from types import SimpleNamespace

import pytest
import torch
from torch import nn

from unalike import InputError
from unalike.core.phase import Batch, mark_head, split
from unalike.methods.base.prototypes import average, measure_gap


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.body = nn.Linear(4, 4), nn.Linear(3, 4)

    def forward(self, x):
        return self.out(self.out(self.body(x)).relu())


def test_features_are_what_the_head_last_takes_in_and_no_hook_stays():
    model, x = HeadFirst(), torch.randn(5, 3)
    mark_head(model, model.out)
    found, output = split(model, x)
    assert torch.equal(found, model.out(model.body(x)).relu()) and torch.equal(output, model(x))
    assert found.requires_grad and not model.out._forward_pre_hooks


def test_a_model_that_ends_in_no_linear_layer_has_no_features():
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Flatten())
    mark_head(model, model[0])
    with pytest.raises(InputError, match=r"End it with an nn\.Linear"):
        split(model, torch.zeros(1, 1, 3))


def test_a_client_sends_the_classes_that_it_has_with_their_shares():
    client = SimpleNamespace(y=torch.tensor([0, 0, 0, 2]), disclosable=slice(None))
    reply = average(torch.tensor([[1.0], [2], [6], [9]]), client)
    assert reply == {"prototypes": {"0": 3, "2": 9}, "shares": {"0": 0.75, "2": 0.25}}


def test_a_class_without_a_prototype_is_not_pulled_to_zero():
    table = {"prototypes": torch.tensor([[1.0, 1], [0, 0]]), "known": torch.tensor([1.0, 0])}
    batch = Batch(None, torch.tensor([0, 1]), table, None)
    assert measure_gap(torch.tensor([[2.0, 4], [5, 5]]), batch).tolist() == [5, 0]
