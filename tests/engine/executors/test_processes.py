"""How workers are started."""

import os

import pytest
import torch

from unalike.engine.executors import processes


@pytest.mark.slow
def test_workers_are_spawned_where_a_gpu_is_in_sight_though_unused(go, clouds, monkeypatch):
    grad, started = torch.autograd.grad, []
    launch, here = processes.launch, os.getpid()

    def unless_forked(*arguments, **options):
        """As torch behaves once a backward pass has started its threads for a GPU."""
        if os.getpid() != here:
            raise RuntimeError("Unable to handle autograd's threading in combination with fork")
        return grad(*arguments, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.autograd, "grad", unless_forked)
    monkeypatch.setattr(processes, "launch", lambda *own: started.append(1) or launch(*own))
    settings = {"method": "pfedes", "rounds": 1, "engine": {"device": "cpu", "stack": False}}
    assert go(clouds(), workers=2, **settings).digests == go(clouds(), **settings).digests
    assert started
