"""`audit`."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from unalike.auditing.findings import findings
from unalike.auditing.leakage import leakage
from unalike.auditing.logged import LOG, logged
from unalike.auditing.simulated import simulated
from unalike.auditing.targets import ModelPart
from unalike.config.arguments import PythonObjects
from unalike.config.experiment import MethodSettings
from unalike.config.uplink import Privacy
from unalike.core.baselines import baseline_of
from unalike.core.errors import InputError
from unalike.core.parts import Layout
from unalike.data.prepare import prepare
from unalike.data.prepared import PreparedData
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.engine.executors.selection import repeatable
from unalike.engine.plan import Plan
from unalike.engine.storage.directory import FORMAT, RunDirectory
from unalike.engine.storage.files import read_json
from unalike.inference import stored
from unalike.study.guarantee import spend_of

_COORDINATOR, _SITE = "coordinator", "site"


class _NoRows(Exception):
    """The text says why, and what to do."""


def audit(
    directory: str | os.PathLike[str],
    /,
    source: Any = None,
    *,
    model: Any = None,
    method: Any = None,
    witness: str | os.PathLike[str] | None = None,
    attacks: bool = True,
    confidence: float = 0.95,
) -> dict[str, Any]:
    """Check a run's log, list what left each client, and measure what the run reveals.

    It writes nothing. Pass `source`, `model` and `method` as for `resume`. `witness` is the other
    side's directory or `log.jsonl`. Without `attacks`, it only checks and lists.

    Raises `InputError` if the log's chain is broken, or the data is not the run's.
    """
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence is {confidence}. Give 0.5 or more and under 1, such as 0.95.")
    place = RunDirectory(Path(directory))
    kind = place.read_manifest()["kind"]
    real, finished = kind in (_COORDINATOR, _SITE), place.results.exists()
    results = read_json(place.results) if finished else {}
    found: dict[str, Any] = {"format": FORMAT, "kind": kind, "finished": finished, "log": None}
    found |= {"privacy": results.get("privacy"), "confidence": confidence, "leakage": None}
    if kind == _SITE and found["privacy"] and found["privacy"]["level"] == "record":
        found["privacy"] |= {"clients": _own_spend(place, found["privacy"])}
    gaps: list[str] = []
    parts = cache(lambda: _parts(place, model, method))
    with repeatable():
        if real:
            keys = place.read_manifest().get("experiment", {}).get("data", {})
            min_count, other = keys.get("min_count", MIN_PEOPLE), _log_of(witness)
            found["log"], found["sent"] = logged(place.path / LOG, other, kind == _SITE, min_count)
            if "disclosure_control" not in keys:
                gaps.append(
                    "This run began under a release without minimum counts, so its replies may "
                    "have held more than is said of them: rare labels, and any common text value."
                )
        elif witness is not None:
            raise InputError(
                f"{place.path} holds a simulation, which has one side. Give no witness."
            )
        else:
            plans = (
                _stored_plans(parts()) if finished else _plans(place, source, model, method, gaps)
            )
            found["sent"] = simulated(place, plans, results)
        try:
            if attacks:
                data = _rows(place, kind, source)
                if (form := data.encoding.task.form) and form.linked:
                    raise _NoRows(
                        "the attacks take each row by itself, and these rows are linked. A "
                        "client's stored model holds its data, so guard it as you do the data."
                    )
                own = [parts()[name] for name in data.rows.names]
                blended = "blends" in read_json(place.index)
                objects = PythonObjects({"model": model, "method": method}).objects
                tried = list(_tried(place, results, data, objects, gaps))
                found["leakage"], more = leakage(
                    own, data, found["privacy"], blended, 1 - confidence, tried
                )
                gaps += more
        except _NoRows as reason:
            gaps.append(f"Nothing was attacked: {reason}")
    return found | {"findings": list(findings(found)), "not_measured": gaps}


def _log_of(witness: str | os.PathLike[str] | None) -> Path | None:
    if witness is None:
        return None
    path = Path(witness).expanduser()
    return path / LOG if path.is_dir() else path


def _own_spend(place: RunDirectory, claim: Mapping[str, Any]) -> dict[str, Any]:
    """The coordinator wrote the claim, and knows nothing of a site's releases."""
    budget = Privacy(level="record", epsilon=claim["budget"], delta=claim["delta"])
    file = max(place.path.glob("privacy/*/*.json"), key=os.path.getmtime, default=None)
    return {place.read_manifest()["site"]["name"]: spend_of(file, budget)} if file else {}


def _rows(place: RunDirectory, kind: str, source: Any) -> PreparedData:
    if kind == _COORDINATOR:
        raise _NoRows("a coordinator has no rows. Run `unalike audit` at a site.")
    if not place.results.exists():
        raise _NoRows("the run has not finished. Run `unalike resume` on it.")
    if kind == _SITE:
        from unalike.deploy.site.rows import prepare_adopted

        try:
            return prepare_adopted(place, source)
        except InputError as error:
            raise _NoRows(f"the site's rows cannot be read again. {error}") from None
    return _read_again(place, source)


def _read_again(place: RunDirectory, source: Any) -> PreparedData:
    experiment = place.experiment()
    if source is None and experiment.data.source is None:
        raise _NoRows("the data came from Python. Pass it again: unalike.audit(directory, source).")
    if source is not None and experiment.data.source is not None:
        raise InputError(f"The run in {place.path} reads {experiment.data.source}. Pass no source.")
    try:
        dtype = getattr(torch, experiment.train.dtype)
        data = prepare(experiment.data, experiment.seed, source, dtype)
    except InputError as error:
        raise _NoRows(f"the data cannot be read again. {error}") from None
    if data.fingerprint != place.read_manifest()["fingerprints"]["data"]:
        raise InputError(
            f"The data changed since the run in {place.path} started, so its training rows are not "
            "known. Put back what it had."
        )
    return data


def _parts(place: RunDirectory, model: Any, method: Any) -> dict[str, list[ModelPart]]:
    """By client. Each architecture of each training is built and checked once."""
    index_of = cache(lambda folder: read_json(folder / "index.json"))
    index, found = index_of(place.models), dict[str, list[ModelPart]]()
    built: dict[tuple[Path, str], stored.StoredModel] = {}
    for name in index.get("blends") or index["clients"]:
        shares = index["blends"][name] if "blends" in index else {"": 1.0}
        for number, (inner, share) in enumerate(shares.items()):
            folder = place.models / Path(inner).name
            entry = index_of(folder)["clients"][name]
            if (key := (folder, entry["model"])) not in built:
                built[key] = stored.load(place.path, name, model, method)[number][1]
            part = ModelPart(share, built[key].plan, built[key].functional_model, folder, entry)
            found.setdefault(name, []).append(part)
    return found


def _tried(
    place: RunDirectory,
    results: Mapping[str, Any],
    data: PreparedData,
    objects: Mapping[str, Any],
    gaps: list[str],
) -> Iterator[ModelPart]:
    """Each method that clients trained under, whether or not they chose its model in the end."""
    experiment, site = place.experiment(), place.read_manifest().get("site")
    compared = [own["training"] for own in results.get("methods", {}).values()]
    for course in compared or [results["training"]]:
        method = MethodSettings.model_validate(course["method"])
        try:
            own = experiment.but(method=method, train={"lr": course["lr"]})
            own = own.but(model={"name": course["model"] or None})
            if site:
                from unalike.deploy.protocol.offer import SiteCode

                code = SiteCode(site["code"], objects)
                own = own.masked_under(site["offer"].get("masked", ())).but(
                    method={"name": code.name(method.name or "")},
                    model={"name": site["model"] or code.name(course["model"][0])},
                )
            if not baseline_of(method.name):
                plan = Plan(own, data.encoding.task, objects)
                functional_model = plan.functional_model(plan.model_of(0, data.rows.names[0]))
                yield ModelPart(0.0, plan, functional_model, place.models, {})
        except InputError as error:
            gaps.append(f"The updates of {method.label} were not attacked. {error}")


def _stored_plans(parts: Mapping[str, list[ModelPart]]) -> Iterator[tuple[Plan, Layout]]:
    kinds = {part.functional_model: part.plan for own in parts.values() for part in own}
    return ((plan, functional_model.layout) for functional_model, plan in kinds.items())


def _plans(
    place: RunDirectory, source: Any, model: Any, method: Any, gaps: list[str]
) -> list[tuple[Plan, Layout]]:
    """Of an unfinished run, from its settings. `gaps` gets the reason if they do not say."""
    experiment = place.experiment()
    try:
        if experiment.method.name is None or not experiment.model.names:
            raise _NoRows("the run chooses its method or model, and has not finished.")
        data = _read_again(place, source)
    except _NoRows as reason:
        gaps.append(f"The channels are not listed: {reason}")
        return []
    plan = Plan(
        experiment, data.encoding.task, PythonObjects({"model": model, "method": method}).objects
    )
    return [(plan, own.layout) for own in plan.functional_models(data.rows.names).values()]
