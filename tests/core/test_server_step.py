import torch

from unalike.core.server_step import ServerStep


def test_it_is_torchs_sgd_on_the_clipped_negative_update():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(5))
    state = {"model": {"w": weight.detach().clone()}}
    optimizer = torch.optim.SGD([weight], lr=0.7, momentum=0.9)
    for scale in (0.1, 3.0, 0.2, 5.0):
        update = scale * torch.randn(5)
        state |= ServerStep(lr=0.7, momentum=0.9, clip=1.0).apply(state, {"w": update})
        weight.grad = -update
        torch.nn.utils.clip_grad_norm_(weight, 1.0)
        optimizer.step()
    torch.testing.assert_close(state["model"]["w"], weight.detach())
