"""What the commands print."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from unalike.core.errors import printable

_MOST_CLIENTS = 200


def show_results(results: Mapping[str, Any]) -> None:
    clients, summary, metric = results["clients"], results["summary"], results["metric"]
    compared = ["alone", "gain", "gain_interval"] if "alone" in results["baselines"] else []
    keys = ["score", *compared, *(["pooled"] if "pooled" in results["baselines"] else [])]
    titles = {"score": metric, "gain_interval": "95% interval"}
    courses = (results["training"], *results["baselines"].values())
    verdict = (lambda figures: "") if any(c["unstable"] for c in courses) else _verdict
    digits = _digits(summary["weighted"])
    lines = [["client", "train", "test", "model", *(titles.get(key, key) for key in keys), ""]]
    for name, client in list(clients.items())[:_MOST_CLIENTS]:
        figures = client.get("fallback", client)
        rows = [str(client["rows"][split]) for split in ("train", "test")]
        remark = f"({figures['metric']})" if "metric" in figures else verdict(figures)
        cells = [_figure(figures[key], key, digits) for key in keys]
        lines.append([printable(name), *rows, printable(client["model"]), *cells, remark])
    totals = [str(sum(c["rows"][split] for c in clients.values())) for split in ("train", "test")]
    overall = summary | {"score": summary["weighted"]}
    cells = [_figure(overall[key], key, digits) for key in keys]
    lines.append(["all", *totals, "", *cells, verdict(summary)])
    _print_table(lines, left={0, 3, len(lines[0]) - 1})
    print(textwrap.fill(" ".join(_footnotes(results)), 100))


def _footnotes(results: Mapping[str, Any]) -> list[str]:
    course, summary = results["training"], results["summary"]
    correction = course["method"].get("correction")
    method = f"{results['method']} + {correction}" if correction else results["method"]
    chosen = "" if course["validation"] is None else ", chosen on validation rows"
    notes = [
        f"Method {method}, lr {course['lr']:g},"
        f" round {course['kept_round']} of {course['rounds']}{chosen}. Scores are on each client's"
        ' own test rows, and "all" weighs clients by those rows.'
    ]
    if "alone" in results["baselines"]:
        notes.append("A positive gain means that joining beat training alone.")
    if summary["undefined"] and any(c["rows"]["test"] for c in results["clients"].values()):
        notes.append(
            f"The {results['metric']} is undefined for {summary['undefined']} of"
            f' {len(results["clients"])} clients, whom "all" leaves out.'
        )
    if len(results["clients"]) > _MOST_CLIENTS:
        notes.append(f"These are the first {_MOST_CLIENTS} clients: results.json has them all.")
    return notes


def _verdict(figures: Mapping[str, Any]) -> str:
    low, high = figures["gain_interval"] or (0, 0)
    return "gains" if low > 0 else "loses" if high < 0 else ""


def _digits(typical: float | None) -> str:
    size = abs(typical or 1)
    return ".3g" if size < 0.01 else ".3f" if size < 100 else ".1f"


def _figure(value: Any, key: str, digits: str) -> str:
    if value is None:
        return "-"
    if key == "gain_interval":
        return f"{value[0]:+{digits}} to {value[1]:+{digits}}"
    return f"{value:+{digits}}" if key == "gain" else f"{value:{digits}}"


def _print_table(lines: Sequence[Sequence[str]], left: set[int]) -> None:
    """Plain columns that are never cut to a terminal's width, with a rule at either end."""
    widths = [max(map(cell_len, column)) for column in zip(*lines)]
    rule = ["-" * width for width in widths[:-1]]
    for line in (lines[0], rule, *lines[1:-1], rule, lines[-1]):
        padded = []
        for i, (cell, width) in enumerate(zip(line, widths)):
            gap = " " * (width - cell_len(cell))
            padded.append(cell + gap if i in left else gap + cell)
        print("  ".join(padded).rstrip())


def show_methods(methods: Sequence[Mapping[str, Any]]) -> None:
    for method in methods:
        options = [
            name if default is None else f"{name} = {json.dumps(default)}"
            for name, default in method["options"].items()
        ]
        details = f"Sends {method['sends']}. Keeps {method['keeps']}."
        details += f" Options: {', '.join(options)}." if options else ""
        print(f"{method['name']:<11} {method['summary']}")
        print(textwrap.fill(details, 100, initial_indent=" " * 12, subsequent_indent=" " * 12))
