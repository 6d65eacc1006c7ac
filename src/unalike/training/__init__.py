"""What stands behind `Client.fit`: a loop, a stack of clients, and the step that both take."""
