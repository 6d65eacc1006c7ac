"""From predictions to scores, intervals and the verdict."""
