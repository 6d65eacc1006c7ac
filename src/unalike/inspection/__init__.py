"""How the data was read and how the clients differ, found through messages alone."""

from unalike.inspection.label_map import label_counts
from unalike.inspection.simulated import inspect_data

__all__ = ["inspect_data", "label_counts"]
