"""The `[data]` table of the experiment file."""
