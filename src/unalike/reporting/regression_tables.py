"""The tables of a regression: its coefficients, each client's own, and survival curves."""

from unalike.core.results import Results, Section
from unalike.reporting.coefficients import Rounded, describe_term, describe_terms, name_ratio
from unalike.reporting.tables import Columns, Kind, ReportTable


def list_regression_tables(results: Results) -> dict[str, ReportTable]:
    """Those that the run has any rows for."""
    makers = (coefficients, client_coefficients, survival)
    return {table.name: table for make in makers if (table := make(results)).records}


def coefficients(results: Results) -> ReportTable:
    """The keys that start with "own." are a real site's estimates from its rows alone."""
    columns: dict[str, tuple[str | None, Kind]] = {
        "term": ("Term", "text"),
        **_list_estimates(results),
    }
    if results.site:
        own = {f"own.{key}": (None, kind) for key, (_, kind) in _list_estimates(results).items()}
        columns |= {key: column for key, column in own.items() if key != "own.outcome"}
    columns |= {"sites": (None, "count"), "q": (None, "score"), "q_p": (None, "figure")}
    columns |= {"i2": (None, "figure"), "ph_p": (None, "figure")}
    return ReportTable("coefficients", columns, describe_terms(results))


def client_coefficients(results: Results) -> ReportTable:
    """Each client's estimates from its rows alone. A real site has its own in `coefficients`."""
    records = [
        describe_term(term, results.regression) | {"client": name}
        for name, own in results.clients.items()
        for term in (own.coefficients if results.site is None else None) or ()
    ]
    columns: Columns = {"client": ("Client", "text"), "term": ("Term", "text")}
    return ReportTable("client_coefficients", {**columns, **_list_estimates(results)}, records)


def _list_estimates(results: Results) -> dict[str, tuple[str | None, Kind]]:
    ratio = name_ratio(results.regression)
    return {
        "estimate": ("Estimate", "figure"),
        "se": ("Standard error", "figure"),
        "interval": (None if ratio else "95% interval", "bounds"),
        **(
            {"ratio": (ratio, "figure"), "ratio_interval": ("95% interval", "bounds")}
            if ratio
            else {}
        ),
        "p": ("p", "figure"),
        "outcome": ("Class", "text"),
        "problem": ("No estimate", "text"),
    }


def survival(results: Results) -> ReportTable:
    """The curve of all clients together comes first, with no client's name."""
    joint = results.regression.survival if results.regression else None
    curves: dict[str | None, Section | None] = {None: joint}
    curves |= {name: own.survival for name, own in results.clients.items()}
    records = [
        {
            "client": name,
            "time": Rounded(time, f"{time:,.10g}"),
            "survival": share,
            "at_risk": count,
        }
        for name, own in curves.items()
        if own
        for time, share, count in zip(own["time"], own["survival"], own["at_risk"])
    ]
    columns: Columns = {
        "client": ("Client", "text"),
        "time": ("Time", "figure"),
        "survival": ("Without an event", "share"),
        "at_risk": ("At risk", "count"),
    }
    return ReportTable("survival", columns, records)
