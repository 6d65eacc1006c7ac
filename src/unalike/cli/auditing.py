"""What `unalike audit` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from unalike.cli.text import print_table, say
from unalike.core.errors import listed

_MOST_CLIENTS, _MOST_COLUMNS = 30, 5


def show_audit(found: Mapping[str, Any]) -> None:
    """The findings in words, then what left the clients, then the attacks."""
    for sentence in (*found["findings"], *found["not_measured"]):
        say(sentence, "  ")
    if "sites" in found["sent"]:
        _show_sites(found["sent"]["sites"])
    else:
        _show_simulation(found["sent"])
    if found["leakage"] and found["leakage"]["models"]:
        _show_attacks(found["leakage"]["models"], found["confidence"])


def _show_sites(sites: Mapping[str, Any]) -> None:
    lines = [["site", "asked for", "rounds", "replies", "bytes", "channels (numbers in all)"]]
    for name, site in sites.items():
        for own in site["messages"]:
            held = ", ".join(f"{c} ({size['numbers']:,})" for c, size in own["channels"].items())
            rounds = "{} to {}".format(*own["rounds"]) if own["rounds"] else ""
            counts = [f"{own[key]:,}" for key in ("replies", "bytes_up")]
            lines.append([name, f"{own['kind']} {own['op']}", rounds, *counts, held or "none"])
        if site["rejected"]:
            lines.append([name, "(replies not taken)", "", f"{site['rejected']:,}"])
        elif not site["messages"]:
            lines.append([name, "(nothing)"])
    _table(lines, {0, 1, 5})
    kinds: dict[str, dict[str, None]] = {}
    for own in (own for site in sites.values() for own in site["messages"] if own["holds"]):
        kinds.setdefault(own["holds"], {})[f"{own['kind']} {own['op']}".strip()] = None
    for holds, names in kinds.items():
        say(f"{', '.join(names)}: {holds}", "  ")


def _show_simulation(sent: Mapping[str, Any]) -> None:
    lines = [["method", "model", "op", "channel", "seen as", "numbers", "tensors"]]
    for own in sent["channels"]:
        seen = "a secure sum" if own["masked"] else "each reply"
        size = "any" if own["tensors"] is None else f"{own['numbers']:,}"
        names = [own[key] for key in ("method", "model", "op", "channel")]
        lines.append([*names, seen, size, listed(own["tensors"], 3) if own["tensors"] else ""])
    _table(lines, {0, 1, 2, 3, 4, 6})
    lines = [["beside training", "times", "bytes", "holding"]]
    for name, own in sent["beside"].items():
        size = "" if own["bytes_up"] is None else f"{own['bytes_up']:,}"
        lines.append([name, f"{own['times']:,}", size, own["holds"]])
    _table(lines, {0, 3})
    clients = sorted(sent["clients"].items(), key=lambda item: -item[1]["bytes_up"])
    lines = [["client", "model", "asked", "accepted", "bytes"]]
    for name, own in clients[:_MOST_CLIENTS]:
        counts = [f"{own[key]:,}" for key in ("asked", "rounds", "bytes_up")]
        lines.append([name, own["model"] or "", *counts])
    _table(lines, {0, 1})
    if len(clients) > _MOST_CLIENTS:
        say(f"These are the {_MOST_CLIENTS} of {len(clients):,} clients that sent the most.")


def _show_attacks(models: Mapping[str, Any], confidence: float) -> None:
    members = [["membership", "pairs", "AUC", "advantage", "epsilon at least", "allowed"]]
    columns = [["attributes", "column", "right: members", "held-out", "excess"]]
    for name, own in models.items():
        attack, allowed = own["membership"], own["epsilon_allowed"]
        figures = [_within(attack, "auc"), _within(attack, "advantage")]
        bounds = [f"{attack['epsilon_at_least']:.2f}", "-" if allowed is None else f"{allowed:.2f}"]
        members.append([name, f"{attack['pairs']:,}", *figures, *bounds])
        for column in own["attributes"][:_MOST_COLUMNS]:
            shares = [f"{column[key]:.2f}" for key in ("members", "held_out")]
            columns.append([name, column["column"], *shares, _within(column, "excess")])
    _table(members, {0})
    _table(columns, {0, 1})
    say(f"Intervals are at {100 * confidence:g}%. A stronger attack may find more than these did.")


def _within(figures: Mapping[str, Any], key: str) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(figures[key], *figures[f"{key}_interval"])


def _table(lines: Sequence[Sequence[str]], left: set[int]) -> None:
    if len(lines) > 1:
        print()
        print_table(lines, left)
