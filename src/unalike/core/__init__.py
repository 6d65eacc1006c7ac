"""The types that methods are written against. Imports nothing else of ours."""
