"""An update: a run that builds on an earlier one, which it never changes."""
