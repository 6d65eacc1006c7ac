"""A site in any framework. It needs NumPy and a few small libraries, and no PyTorch.

The names in `__all__` are the public interface.
"""

from unalike.deploy.light.joining import join
from unalike.deploy.light.training import Brief, Mapped, Trainer

__all__ = ["Brief", "Mapped", "Trainer", "join"]
