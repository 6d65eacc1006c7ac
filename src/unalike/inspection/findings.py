"""An inspection's findings, as sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from unalike.core.errors import listed, quoted

_NAMED = 5


def findings(found: Mapping[str, Any]) -> list[str]:
    return [*_shifts(found), *_suspects(found["suspects"])]


def _shifts(found: Mapping[str, Any]) -> Iterator[str]:
    if sum(client["rows"] > 0 for client in found["clients"].values()) < 2:
        yield "Only one client has training rows, so there is nothing to compare."
        return
    label, feature, concept = (found["shifts"][kind] for kind in ("label", "feature", "concept"))
    if label["found"]:
        what = "shares of the classes" if found["target"]["classes"] else "distributions of targets"
        like = f" The nearest Dirichlet alpha is {found['alpha']:.3g}." if found["alpha"] else ""
        yield f"Label shift: the clients have different {what}{_most(label)}.{like}"
    if feature["found"]:
        columns = feature["columns"]
        where = f" It is largest in {listed(columns, _NAMED)}." if columns else ""
        yield (
            "Feature shift: the clients' inputs differ by more than their targets explain"
            f"{_most(feature)}.{where}"
        )
    if concept["found"]:
        yield (
            "Concept shift: like inputs have different targets from client to client"
            f"{_most(concept)}. Check that all record the target in one way."
        )
    if absent := [kind for kind, shift in found["shifts"].items() if not shift["found"]]:
        kinds = " or ".join(filter(None, [", ".join(absent[:-1]), absent[-1]]))
        yield f"No {kinds} shift was found. Few rows can hide one."


def _most(shift: Mapping[str, Any]) -> str:
    return f", most of all {listed(shift['clients'], _NAMED)}" if shift["clients"] else ""


def _suspects(suspects: list[dict[str, Any]]) -> Iterator[str]:
    used = [suspect for suspect in suspects if suspect["used"]]
    for suspect in used[:_NAMED]:
        name, why = quoted(suspect["column"]), suspect["why"]
        if suspect["kind"] == "leak":
            yield (
                f"{name} may leak the target: {why}. Unless it is known at the time of a "
                "prediction, list it in data.ignore."
            )
        else:
            yield f"{name} may be an identifier: {why}. If it is one, list it in data.ignore."
    if more := [suspect["column"] for suspect in used[_NAMED:]]:
        yield f"Also suspect: {listed(more)}."
    if aside := [suspect["column"] for suspect in suspects if not suspect["used"]]:
        yield f"Set aside as identifiers or free text: {listed(aside)}."
