"""The client's side of a training, wherever the client is."""
