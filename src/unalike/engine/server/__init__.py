"""The server's side of a training: rounds, schedules, reduction and stopping."""
