"""The coordinator's side: `serve`."""
