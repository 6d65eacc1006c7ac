"""From a question to an answer: choosing settings, baselines, and statistics."""
