"""All that left each real site, by the hash-chained log of either side."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unalike.deploy.https.audit_log import verify
from unalike.disclosure.declarations import meaning

LOG = "log.jsonl"
_TASKS, _REJECTED = ("task-sent", "task-received"), ("reply-refused", "reply-stale")


def logged(
    log: Path, witness: Path | None, at_site: bool, min_count: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state of the chain, and the replies. Raises InputError at the first line at fault.

    A site logs a reply before it leaves. The coordinator describes only those that it accepts.
    """
    entries = verify(log, witness)
    tasks: dict[tuple[str, str], Mapping[str, Any]] = {}
    sites: dict[str, dict[str, Any]] = {}
    for entry in (entry for entry in entries if "site" in entry):
        site = sites.setdefault(
            entry["site"], {"replies": 0, "bytes_up": 0, "rejected": 0, "messages": {}}
        )
        key = entry["site"], entry.get("task", "")
        if entry["event"] in _TASKS:
            tasks[key] = entry
        elif entry["event"] in _REJECTED:
            site["rejected"] += 1
        elif entry["event"] == ("reply-sent" if at_site else "reply-accepted"):
            _count(site, tasks.get(key, {}), entry)
    for site in sites.values():
        site["messages"] = [
            own | {"holds": meaning(own["kind"], own["op"], min_count)}
            for own in site["messages"].values()
        ]
    chain = {"lines": len(entries), "last_hash": entries[-1]["hash"] if entries else None}
    return chain | {"witness": witness and str(witness)}, {"sites": sites}


def _count(site: dict[str, Any], task: Mapping[str, Any], reply: Mapping[str, Any]) -> None:
    kind, op = (str(task.get(key) or "") for key in ("kind", "op"))
    blank = {"kind": kind, "op": op, "replies": 0, "bytes_up": 0, "rounds": None, "channels": {}}
    message = site["messages"].setdefault((kind, op), blank)
    for total in (site, message):
        total["replies"] += 1
        total["bytes_up"] += reply.get("size", 0)
    if isinstance(number := task.get("round"), int):
        seen = [number, *(message["rounds"] or ())]
        message["rounds"] = [min(seen), max(seen)]
    # The sender wrote this, so it may be anything.
    sends = reply.get("sends", {})
    for channel, size in (sends if isinstance(sends, dict) else {"(unreadable)": {}}).items():
        counts = message["channels"].setdefault(channel, {"tensors": 0, "numbers": 0})
        for key in counts:
            count = size.get(key) if isinstance(size, dict) else None
            counts[key] += count if isinstance(count, int) else 0
