import torch

from unalike.methods.base.averaging import ServerStep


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


def test_adagrad_is_torchs_with_tau_as_its_start_and_its_epsilon():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(5))
    state = {"model": {"w": weight.detach().clone()}}
    optimizer = torch.optim.Adagrad([weight], 0.3, initial_accumulator_value=0.01, eps=0.1)
    for update in torch.randn(4, 5):
        state |= ServerStep(0.3, optimizer="adagrad", tau=0.1).apply(state, {"w": update})
        weight.grad = -update
        optimizer.step()
    torch.testing.assert_close(state["model"]["w"], weight.detach())


def test_a_name_that_is_left_out_keeps_its_value_and_its_moments():
    step, one = ServerStep().but(optimizer="adam"), torch.ones(2)
    before = step.apply({"model": {"a": one, "b": one}}, {"a": one, "b": one})
    after = step.apply(before, {"a": one})
    for channel in ("model", "velocity", "variance"):
        assert after[channel]["b"] is before[channel]["b"]
        assert not torch.equal(after[channel]["a"], before[channel]["a"])


def test_another_optimizer_keeps_what_was_set_and_brings_its_own_defaults():
    assert ServerStep(lr=0.5).but(optimizer="adam") == ServerStep(0.5, 0.9, None, "adam")
