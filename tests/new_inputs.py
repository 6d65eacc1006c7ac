import torch

from unalike.data.config.settings import DataSettings
from unalike.data.new_rows import read_new_rows


def inputs_of(encoding, source, dtype=torch.float32):
    """One encoded row for each row of a file, frame or array, as `predict` reads it."""
    return read_new_rows(source, encoding, DataSettings(), dtype).x
