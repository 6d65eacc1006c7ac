"""Where simulated clients run: inline, in worker processes, or on Ray."""
