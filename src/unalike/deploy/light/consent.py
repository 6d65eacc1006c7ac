"""Which runs a light site can take part in, and what it then agrees to."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from unalike.core.baselines import ALONE
from unalike.core.errors import InputError, listed, quoted
from unalike.disclosure.declarations import MethodUploads, Scope, is_masked
from unalike.disclosure.minimums import site_min_count

# Reading a method's declarations takes PyTorch, so here they are lists. A test holds them true.
PLAIN = (
    *("fedavg", "fedavgm", "fedadam", "fedadagrad", "fedyogi", "fedbuff"),
    *("fedper", "fedbn", "lg-fedavg"),
)
"""A site's part in these is to train on its loss, and to send the shared tensors' update."""
OWN_TRAINING = ("pfedes", "fedprox", "fedrep")
"""These send the same, and train in a way of their own."""

_OTHER_ROWS = ("text", "ratings", "graph", "modalities", "windows", "periods")
_REMEDY = "Ask the coordinator to change that, or join with the whole of unalike."


def check_offer(offer: Mapping[str, Any], implemented: Collection[str]) -> None:
    if not {"run", "compare", "methods", "experiment"} <= offer.keys():
        raise InputError("The invite names no run. Give one that `unalike serve` wrote.")
    if offer["compare"]:
        raise InputError(f"A light site cannot take part in a comparison. {_REMEDY}")
    check_settings(offer["experiment"], implemented)


def check_settings(settings: Mapping[str, Any], implemented: Collection[str]) -> None:
    method, uplink = settings.get("method", {}), settings.get("uplink", {})
    data = settings.get("data", {})
    obstacles = {
        "no data.schema": not data.get("schema"),
        **{f"data.{key}": key in data for key in _OTHER_ROWS},
        "no method.name": not method.get("name"),
        "method.correction": method.get("correction"),
        'method.send = "gradient"': method.get("send") == "gradient",
        'method.weighting = "validation"': method.get("weighting") == "validation",
        "uplink.compress": uplink.get("compress"),
        "uplink.privacy": uplink.get("privacy"),
        "downlink.compress": settings.get("downlink", {}).get("compress"),
        "schedule.adapt": settings.get("schedule", {}).get("adapt"),
        "fallback": settings.get("fallback"),
    }
    if found := [words for words, present in obstacles.items() if present]:
        raise InputError(
            f"A light site cannot take part in a run that has {' and '.join(found)}. {_REMEDY}"
        )
    if (name := method["name"]) not in (*PLAIN, *OWN_TRAINING, ALONE):
        raise InputError(
            f"The run's method is {quoted(name)}, and a light site can do only "
            f"{listed([*PLAIN, *OWN_TRAINING], 20)}. {_REMEDY}"
        )
    if name not in (*implemented, ALONE):
        raise InputError(
            f"The run's method is {quoted(name)}, which is not among this site's. If the trainer "
            f"trains as that method asks, pass methods=[{quoted(name)}]."
        )


def make_scope(offer: Mapping[str, Any], min_count: int | None, shares_scores: bool) -> Scope:
    """`min_count` is the site's own, if it has set one."""
    settings, name = offer["experiment"], offer["experiment"]["method"]["name"]
    masked = partial(is_masked, settings, offer.get("masked", ()))
    update = "the update of those weights that the run shares and the trainer's names map"
    methods = [
        MethodUploads(name, update, ["train"], ["update", "buffers"], masked(name)),
        MethodUploads(ALONE, "", ["train"], [], masked(ALONE)),
    ]
    return Scope(
        min_count=site_min_count(settings["data"].get("min_count", 0), min_count),
        methods=methods,
        masks_statistics=masked(ALONE),
        min_sites=settings.get("uplink", {}).get("least") or 3,
        shares_scores=shares_scores,
    )


def narrow_scope(scope: Scope, method: str) -> Scope:
    """While the site trains under `method`."""
    return replace(scope, methods=[own for own in scope.methods if own.name == method])
