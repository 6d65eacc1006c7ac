"""How rows become tensors."""
