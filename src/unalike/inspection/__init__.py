"""How the data was read and how the clients differ, found through messages alone."""
