"""A regression's table of coefficients, in the terminal."""

from unalike.cli.printing import print_table, print_text
from unalike.core.results import Results
from unalike.reporting.coefficients import choose_headings, explain_terms, state_checks, write_title
from unalike.reporting.regression_tables import coefficients

_MOST_TERMS = 60


def print_coefficients(results: Results) -> None:
    if results.regression is None:
        return
    table = coefficients(results).select(choose_headings(results))
    figures = [key for key, (_, kind) in table.shown.items() if kind != "text"]
    rows = list(zip(*(table.cells(key, blank="-" * (key in figures)) for key in table.shown)))
    headings = [heading[0].lower() + heading[1:] for heading, _ in table.shown.values()]
    right = [place for place, key in enumerate(table.shown) if key in figures]
    print()
    print_text(f"{write_title(results.regression)}:")
    print_table(headings, rows[:_MOST_TERMS], right)
    cut = f"These are the first {_MOST_TERMS} terms: results.json has them all."
    print_text(" ".join([*explain_terms(results), *[cut] * (len(rows) > _MOST_TERMS)]))
    for finding in state_checks(results):
        print_text(finding)
