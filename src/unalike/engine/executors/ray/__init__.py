"""The Ray executor. Only `connection` can be imported without Ray."""
