"""Federated averaging as one loop, on torch's default threads: `with_plain.py FOLDER`."""

import random
import sys
import time
from pathlib import Path

import torch
from work import Work


def main(folder: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    work = Work(folder)
    shared = {name: tensor.clone() for name, tensor in work.model.state_dict().items()}
    moments = [time.perf_counter()]
    for _ in range(work.rounds):
        cohort = random.sample(range(len(work.sizes)), work.cohort)
        rows = sum(work.sizes[client] for client in cohort)
        mean = {name: torch.zeros_like(tensor) for name, tensor in shared.items()}
        for client in cohort:
            work.model.load_state_dict(shared)
            work.train(client)
            for name, tensor in work.model.state_dict().items():
                mean[name].add_(tensor, alpha=work.sizes[client] / rows)
        shared = mean
        moments.append(time.perf_counter())
    work.model.load_state_dict(shared)
    work.finish("plain", moments)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
