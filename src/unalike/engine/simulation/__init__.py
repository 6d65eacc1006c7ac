"""Clients on this machine, on a virtual clock."""
