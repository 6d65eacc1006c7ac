"""The page's first screen, for those who decide and know no statistics.

It names no method, and explains each term that it uses. The decision is the verdict's own first
sentence, so that it reads the same in the terminal, in `results.json` and here.
"""
