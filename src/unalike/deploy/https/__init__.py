"""Tasks and replies over HTTPS. It knows nothing of training."""
