"""From a question to an answer: choose settings, train, and judge. Start reading at `flow`."""
