"""What a reader must know before trusting a run's table."""

from collections.abc import Iterator, Mapping
from typing import Any

from unalike.core.errors import listed


def cautions(results: Mapping[str, Any]) -> Iterator[str]:
    clients, baselines = results["clients"], results["baselines"]
    for course in (results["training"], *baselines.values()):
        if course["unstable"] and not course["diverged"]:
            yield (
                f"Under {course['method']['name']}, the models are far worse than a constant, so "
                "no gain means anything. Lower train.lr, set train.clip, or scale the inputs."
            )
    if "alone" in baselines and baselines["alone"]["improving"]:
        yield (
            "Training alone was still improving in its last round, so part of a gain may be only "
            "faster learning. Raise rounds, or leave it out."
        )
    if results.get("sites", len(clients)) == 1 and "alone" in baselines:
        yield "There is one client, so a gain comes from the way of training, and not from joining."
    if not (results.get("withheld") or any(own["rows"]["test"] for own in clients.values())):
        yield "There are no test rows, so nothing is scored. Give data.split a test share."
    unasked = [name for name, c in clients.items() if c["rows"]["train"] and not c["rounds"]]
    if 0 < len(unasked) < len(clients):
        yield (
            f"{listed(unasked)} took part in no round, so whatever is personal in their models is "
            "untrained. Raise rounds or schedule.fraction."
        )
