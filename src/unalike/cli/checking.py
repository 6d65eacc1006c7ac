"""What `join --check` asks and prints."""

import sys
from pathlib import Path
from typing import Any

import typer

import unalike
from unalike.cli.printing import describe_disclosure, print_table, print_text
from unalike.core.errors import InputError, printable
from unalike.deploy.site.checking import CheckFailed, Shown

_MOST_COLUMNS = 200


def run_check(invite: Path | None, data: str | None, yes: bool, options: dict[str, Any]) -> None:
    def agrees(shown: Shown) -> bool:
        if not (yes or sys.stdin.isatty()):
            return False
        words = f"The check tells {shown['coordinator']}: {' '.join(shown['check_leaves'])}"
        print(printable(words), file=sys.stderr)
        return yes or typer.confirm("Tell the coordinator?", err=True)

    try:
        _print_check(unalike.join(invite, data, yes=agrees, check=True, **options))
    except CheckFailed as failed:
        _print_check(failed.shown)
        sys.stdout.flush()
        raise InputError(f"{data or 'The file'} is not ready. {failed}") from None


def _print_check(shown: Shown) -> None:
    if "leaves" in shown:
        print(describe_disclosure(shown))
    else:
        print(*(printable(f"Note: {notice}") for notice in shown["notices"]), sep="\n")
    lines = [
        [own["name"], own["kind"], own["values"], _share(own.get("missing")), own["expected"] or ""]
        for own in shown["columns"]
    ]
    header = ["column", "read as", "here", "missing", "the run expects"]
    print_table(header, lines[:_MOST_COLUMNS], right=(3,))
    if len(lines) > _MOST_COLUMNS:
        print_text(f"These are the first {_MOST_COLUMNS} of {len(lines):,} columns.")
    print()
    # Not wrapped, so that a proposed line can be copied.
    for warning in shown["warnings"]:
        print(printable(f"Suspicious: {warning}"))
    if shown["ready"]:
        print("The file is ready, as far as this check can tell.")
    if shown["told"] is not None:
        print("The coordinator has been told. The invite is still good.")
    elif not shown["asked"]:
        print("With --yes, the check compares with the other sites, and tells the coordinator.")
        print("Nothing was sent.")


def _share(share: float | None) -> str:
    return f"{max(share, 0.01):.0%}" if share else ""
