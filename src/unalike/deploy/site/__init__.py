"""A site's side: `join`."""
