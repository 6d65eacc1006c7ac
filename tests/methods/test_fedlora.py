"""Products of adapters, worked out with NumPy's SVD."""

import numpy as np
import pytest
import torch
from torch import nn

from unalike import InputError


class Adapted(nn.Module):
    def __init__(self, rank, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(width, 3).double()
        self.lora_A = nn.Linear(6, rank, bias=False).double()
        self.lora_B = nn.Linear(rank, width, bias=False).double()

    def forward(self, x):
        return self.head(self.lora_B(self.lora_A(x)).tanh())


def product(tensors):
    return (tensors["lora_B.weight"] @ tensors["lora_A.weight"]).numpy()


def best(matrix, rank):
    u, s, vt = np.linalg.svd(matrix)
    return u[:, :rank] * s[:rank] @ vt[:rank]


@pytest.mark.parametrize("ranks", [(1, 2, 4), (3, 3, 3)])
def test_each_client_gets_the_best_of_its_rank_to_the_mean_product(paper, ranks):
    course = paper.run("fedlora", 1, model=[Adapted(rank) for rank in ranks])
    widest, mean = Adapted(max(ranks)).state_dict(), 0
    for rank, share, (x, y) in zip(ranks, paper.shares, paper.rows):
        net, a, b = Adapted(rank), widest["lora_A.weight"], widest["lora_B.weight"]
        net.load_state_dict(widest | {"lora_A.weight": a[:rank], "lora_B.weight": b[:, :rank]})
        optimizer = torch.optim.SGD(net.parameters(), paper.LR)
        for _ in range(paper.EPOCHS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        mean += float(share) * product(net.state_dict())
    for rank, delivery in zip(ranks, course.final_models()):
        assert delivery.stored["lora_A.weight"].shape == (rank, 6)
        np.testing.assert_allclose(product(delivery.stored), best(mean, rank), atol=1e-10)
    if len(set(ranks)) == 1:
        factors = paper.run("fedavg", 1, model=Adapted(3)).final_models()[0].stored
        assert np.abs(product(factors) - best(mean, 3)).max() > 1e-4


def test_without_adapters_it_is_fedavg(paper):
    w = paper.start
    for _ in range(paper.ROUNDS):
        w = w + paper.mean(paper.updates(w))
    paper.agrees(paper.run("fedlora"), w)


def test_models_that_differ_in_more_than_rank_are_refused(paper):
    with pytest.raises(InputError, match="do not have in common"):
        paper.run("fedlora", model=[Adapted(2), Adapted(2, width=4)])
