"""Using a finished run: load one client's model, predict with it, or export it."""
