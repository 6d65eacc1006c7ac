"""What `evaluate` prints."""

from unalike.cli.printing import print_table, print_text
from unalike.reporting.evaluation import Evaluated, list_tables

_MOST_ROWS = 40


def print_evaluation(found: Evaluated) -> None:
    """The findings in words, then the tables."""
    for sentence in found["text"]:
        print_text(sentence, "  ")
    print_text(
        f"Rows: {found['rows']:,}. People: {found['people']:,}. Scored: {found['labelled']:,}."
    )
    for _, (headings, rows) in list_tables(found):
        print_table(headings, rows[:_MOST_ROWS], right=range(1, len(headings)))
        if len(rows) > _MOST_ROWS:
            print_text(f"These are the first {_MOST_ROWS} of {len(rows):,}: see --json.")
