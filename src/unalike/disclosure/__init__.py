"""What may leave a site, and the gate that holds it to that. It needs no PyTorch."""
