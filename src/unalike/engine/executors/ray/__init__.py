"""The Ray executor. Only `connection` and `code` can be imported without Ray."""
