"""The recipes that most methods are settings of."""
