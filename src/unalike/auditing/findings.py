"""The audit's figures, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from unalike.core.errors import listed, quoted

_CLOSE, _PICKED = 0.5, 0.5


def findings(found: Mapping[str, Any]) -> Iterator[str]:
    if chain := found["log"]:
        against = (
            f"It agrees with {chain['witness']}."
            if chain["witness"]
            else "Only the other side's log would show a log that was written afresh."
        )
        yield f"The log's chain holds, over {chain['lines']:,} lines. {against}"
    for name, site in found["sent"].get("sites", {}).items():
        if unknown := [f"{m['kind']} {m['op']}" for m in site["messages"] if m["holds"] is None]:
            yield f"{quoted(name)} sent {listed(unknown)}, which this version does not declare."
    if (leakage := found["leakage"]) is None:
        return
    for own in leakage["models"].values():
        yield from _of_model(own, found["privacy"])
    if inverted := leakage["reconstruction"]:
        if len(leakage["inverted"]) > 1:
            yield (
                f"Updates were sent under {listed(leakage['inverted'], 20)}. Those of "
                f"{quoted(inverted['method'])} give most away to this attack."
            )
        yield from _of_updates(inverted)


def _of_model(own: Mapping[str, Any], privacy: Mapping[str, Any] | None) -> Iterator[str]:
    attack, allowed = own["membership"], own["epsilon_allowed"]
    (low, high), least = attack["auc_interval"], attack["epsilon_at_least"]
    leaks = low > 0.5 or attack["advantage_interval"][0] > 0 or least > 0
    verdict = "tells training rows from others" if leaks else "shows no leak of membership"
    text = (
        f"An attack on {own['model']} {verdict}: AUC {attack['auc']:.2f} ({low:.2f} to {high:.2f}),"
        f" and epsilon at least {least:.2f}."
    )
    if allowed is None:
        yield text + " This model is outside the guarantee." * (privacy is not None)
    elif least <= allowed:
        yield f"{text} That is within the {allowed:.2f} that the guarantee allows for a row."
    else:
        yield (
            f"{text} That is BEYOND the {allowed:.2f} that the guarantee allows for a row. Either "
            "held-out rows are unlike training rows, rows repeat, or the guarantee has failed."
        )
    if told := [c["column"] for c in own["attributes"] if c["excess_interval"][0] > 0]:
        yield f"It also gives away {listed(told)} more often for training rows than for others."


def _of_updates(inverted: Mapping[str, Any]) -> Iterator[str]:
    seen = {"sent": "As it leaves a client", "released": "With the noise of a release"}
    for view, own in inverted["views"].items():
        verdict = "does not give its input away to this attack"
        if own["error"] < _CLOSE * inverted["baseline_error"]:
            verdict = "gives its input away"
        elif own["picked"] >= _PICKED and inverted["candidates"] >= 10:
            verdict = f"is enough to pick that row out of {inverted['candidates']}"
        yield (
            f"{seen[view]}, one row's update {verdict}: the error is {own['error']:.2f}, and the "
            f"mean row's is {inverted['baseline_error']:.2f}."
        )
    if inverted["hidden_by_secure_sum"]:
        yield "The secure sum hides single updates, so the coordinator never sees one as it leaves."
