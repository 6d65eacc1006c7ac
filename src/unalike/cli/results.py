"""What the commands print."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from unalike.cli.text import print_table, say
from unalike.core.baselines import CONTROLS
from unalike.core.figures import as_judged, basis_of
from unalike.models.factory import label
from unalike.study.evaluation.claims import CANNOT_TELL

_MOST_CLIENTS = 200


def show_results(results: Mapping[str, Any]) -> None:
    clients = {name: as_judged(own) for name, own in results["clients"].items()}
    summary, metric = as_judged(results["summary"]), results["metric"]
    compared = ["alone", "gain", "gain_interval"] if "alone" in results["baselines"] else []
    keys = ["score", *compared, *(["pooled"] if "pooled" in results["baselines"] else [])]
    titles = {"score": metric, "gain_interval": "95% interval"}
    judgement = results.get("verdict", {})
    verdict = (lambda figures: "") if judgement.get("federate") is None else _verdict
    digits = _digits(summary["weighted"])
    lines = [["client", "train", "test", "model", *(titles.get(key, key) for key in keys), ""]]
    for name, client in list(clients.items())[:_MOST_CLIENTS]:
        figures = client.get("fallback", client) if client["score"] is None else client
        rows = list(map(str, _rows(client)))
        remark = f"({figures['metric']})" if "metric" in figures else verdict(figures)
        cells = [_figure(figures[key], key, digits) for key in keys]
        lines.append([name, *rows, client["model"], *cells, remark])
    totals = [str(sum(own)) for own in zip(*map(_rows, clients.values()))]
    overall = summary | {"score": summary["weighted"], "verdict": judgement.get("overall")}
    cells = [_figure(overall[key], key, digits) for key in keys]
    lines.append(["all", *totals, "", *cells, verdict(overall)])
    print_table(lines, left={0, 3, len(lines[0]) - 1}, total=True)
    say(" ".join(_footnotes(results)))
    if "methods" in results:
        _show_contenders(results, digits)
    if "newcomers" in results:
        print()
        _show_newcomers(results["newcomers"], metric)
    if "series" in results:
        _show_series(results["series"], digits)
    if "verdict" in results:
        print()
        say(" ".join(results["verdict"]["text"]))


def show_newcomer(results: Mapping[str, Any]) -> None:
    ((name, own),), metric = results["clients"].items(), results["metric"]
    adapted = f"adapted {own['parameters']:,} parameters for {own['epochs']} epochs"
    say(
        f"{name} starts from {own['method']} ({own['model']}), and its {own['rows']['train']:,} "
        f"rows {adapted if own['epochs'] else 'gave no cause to change that model'}."
    )
    if own["score"] is not None:
        _show_newcomers(results, metric)
    elif (found := own["cross_validated"])["score"] is not None:
        score, alone = (_figure(found[key], key, _digits(found["score"])) for key in found)
        say(
            f"Cross-validated {metric}: {score}, against {alone} alone. Those rows also chose the "
            "settings, so both are flattered. To set test rows aside, set data.split."
        )


def _show_newcomers(found: Mapping[str, Any], metric: str) -> None:
    keys, digits = ["alone", "gain", "gain_interval"], _digits(found["summary"]["weighted"])

    def cells(own: Mapping[str, Any], score: str) -> list[str]:
        return [_figure(own[key], key, digits) for key in (score, *keys)]

    lines = [["newcomer", "rows", "test", "method", metric, "alone", "gain", "95% interval"]]
    for name, own in list(found["clients"].items())[:_MOST_CLIENTS]:
        rows = [str(own["rows"][split]) for split in ("train", "test")]
        lines.append([name, *rows, own["method"], *cells(own, "score")])
    if several := len(found["clients"]) > 1:
        each = found["methods"] if len(found["methods"]) > 1 else {}
        for name, own in (each | {"the choice": found["summary"]}).items():
            lines.append(["all", "", "", name, *cells(own, "weighted")])
    print_table(lines, left={0, 3}, total=several)


def _show_contenders(results: Mapping[str, Any], digits: str) -> None:
    keys = ["weighted", "worst", "gain", "gain_interval"]
    lines = [["method", "model", results["metric"], "worst", "gain", "95% interval", "chosen"]]
    for name, own in results["methods"].items():
        models = own["training"]["model"]
        model = label(models[0]) if len(models) == 1 else f"{len(models)} models"
        lines.append(
            [name, model, *(_figure(own[k], k, digits) for k in keys), f"{own['chosen']:.0%}"]
        )
    lines.append(["the choice", "", *(_figure(results["summary"][k], k, digits) for k in keys), ""])
    print()
    print_table(lines, left={0, 1}, total=True)
    say(
        f"Each method had {results['trials']} trials at most. The choice is each client's blend of "
        f"them, by validation rows. Their best single one is {results['winner']}: see best.toml."
    )


def _show_series(series: Sequence[Mapping[str, Any]], digits: str) -> None:
    def cell(own: Mapping[str, Any] | None) -> str:
        spread = "" if not own or own["weighted_sd"] is None else f" ±{own['weighted_sd']:{digits}}"
        return _figure(own and own["weighted"], "", digits) + spread

    names = list(dict.fromkeys(name for point in series for name in point["methods"]))
    lines = [[*series[0]["settings"], *names, "the choice"]]
    held_out = ["newcomers"] * any("newcomers" in point for point in series)
    lines[0] += held_out
    for point in series:
        cells = [cell(point["methods"].get(name)) for name in names]
        cells += [cell(point.get(key)) for key in ("choice", *held_out)]
        lines.append([*map(str, point["settings"].values()), *cells])
    print()
    print_table(lines, left=set(range(len(series[0]["settings"]))))
    if (seeds := len(series[0]["choice"]["by_seed"])) > 1:
        say(f"Means and standard deviations over {seeds} seeds. The rest is of the first.")


def _footnotes(results: Mapping[str, Any]) -> list[str]:
    course, summary = results["training"], results["summary"]
    correction = course["method"].get("correction")
    method = f"{results['method']}+{correction}" if correction else results["method"]
    chosen = "" if course["validation"] is None else ", chosen on validation rows"
    rate = "" if course["lr"] is None else f", lr {course['lr']:g}"
    trained = f"Method {method}{rate}, round {course['kept_round']} of {course['rounds']}"
    notes = [] if "methods" in results else [f"{trained}{chosen}."]
    if any("choice" in client for client in results["clients"].values()):
        notes.append("Each client predicts with the models that its validation rows chose.")
    notes.append(
        'Scores are on each client\'s own test rows, and "all" weighs clients by those rows.'
    )
    if folds := as_judged(summary).get("folds"):
        notes.append(
            f"They are over {folds} folds. The models, and all below, are the first one's."
        )
    if parts := results["baselines"].get("alone", {}).get("parts"):
        each = [
            f"{own['score']:.4g} by {name if name in CONTROLS.values() else '+'.join(own['model'])}"
            for name, own in parts.items()
            if own["score"] is not None
        ]
        notes.append(
            f"Alone is each client's blend of its own models, which score {', '.join(each)}."
            * bool(each)
        )
    if "alone" in results["baselines"]:
        notes.append("A positive gain means that joining beat training alone.")
        notes.append('"gains" and "loses" allow for the number of clients; the intervals do not.')
    if summary["undefined"] and any(c["rows"]["test"] for c in results["clients"].values()):
        notes.append(
            f"The {results['metric']} is undefined for {summary['undefined']} of"
            f' {len(results["clients"])} clients, whom "all" leaves out.'
        )
    if len(results["clients"]) > _MOST_CLIENTS:
        notes.append(f"These are the first {_MOST_CLIENTS} clients: results.json has them all.")
    return notes


def _rows(client: Mapping[str, Any]) -> tuple[int, int]:
    return client["rows"]["train"], client.get("test_rows", client["rows"]["test"])


def _verdict(figures: Mapping[str, Any]) -> str:
    word = "" if figures["verdict"] == CANNOT_TELL else figures["verdict"]
    return (
        f"{word} ({basis})".strip() if "model" in figures and (basis := basis_of(figures)) else word
    )


def _digits(typical: float | None) -> str:
    size = abs(typical or 1)
    return ".3g" if size < 0.01 else ".3f" if size < 100 else ".1f"


def _figure(value: Any, key: str, digits: str) -> str:
    if value is None:
        return "-"
    if key == "gain_interval":
        return f"{value[0]:+{digits}} to {value[1]:+{digits}}"
    return f"{value:+{digits}}" if key == "gain" else f"{value:{digits}}"


def show_methods(methods: Sequence[Mapping[str, Any]]) -> None:
    for method in methods:
        options = [
            name if default is None else f"{name} = {json.dumps(default, default=repr)}"
            for name, default in method["options"].items()
        ]
        details = [
            f"{key.title()} {method[key]}." for key in ("sends", "keeps", "shows") if method[key]
        ]
        details += ["Models may differ."] * method.get("models_may_differ", False)
        lists = {
            "Needs": method.get("needs"),
            "Takes": method.get("combines_with"),
            "Options:": options,
        }
        details += [f"{title} {', '.join(words)}." for title, words in lists.items() if words]
        say(f"{method['name']:<11} {method['summary']}", " " * 12)
        say(" " * 12 + " ".join(details), " " * 12)
