"""How clients agree on an encoding, by messages alone."""
