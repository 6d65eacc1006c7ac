"""Print the most float32 FLOP/s that a matrix product reaches on all cores: `peak.py [SECONDS]`."""

import sys
import time
from collections.abc import Callable

import torch
from joblib import cpu_count
from torch import Tensor

_SIDES = (512, 1024, 2048)


def peak(seconds: float) -> float:
    """The best single product, given `seconds` for each library and size."""
    torch.set_num_threads(cpu_count())
    products = [torch.mm]
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        products.append(_onednn)
    return max(_rate(product, side, seconds) for product in products for side in _SIDES)


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _rate(product: Callable[[Tensor, Tensor], Tensor], side: int, seconds: float) -> float:
    left, right = torch.randn(2, side, side)
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        product(left, right)
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


if __name__ == "__main__":
    print(peak(float(sys.argv[1]) if sys.argv[1:] else 1.0))
