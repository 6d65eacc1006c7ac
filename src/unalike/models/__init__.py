"""From a name or a module to a checked model that serves every client of its architecture."""
