"""`join --check`: the site's file against the run. The coordinator is told only if the site agrees.

A check answers no task and keeps no file, so the invite stays as it was.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from unalike.core.errors import InputError
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import SiteDataset
from unalike.data.review import Expected, Review, review_site, review_unread
from unalike.deploy.https.connection import Outage
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_client import TaskClient
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.dataset import read_dataset
from unalike.deploy.site.joining import preview
from unalike.disclosure.declarations import Scope, list_declarations
from unalike.disclosure.gate import DisclosureGate
from unalike.disclosure.readiness import MOST_COLUMNS, CheckReport, Finding, UsualColumn

Shown = dict[str, Any]


class CheckFailed(InputError):
    """`shown` is what a check that passes returns."""

    def __init__(self, message: str, shown: Shown) -> None:
        super().__init__(message)
        self.shown = shown


def check_site(
    invite: Invite,
    consent: Consent,
    given: object,
    agrees: Callable[[Shown], bool],
    recall: Callable[[SiteDataset], tuple[SiteDataset, Shown]],
) -> Shown:
    """`given` is as for `read_dataset`. Raises CheckFailed for a file that would stop the run.

    `recall` gives the rows their splits in an update, and says what has changed.
    """
    settings, scope = consent.experiment.data, replace(consent.scope(), checks=True)
    dataset: SiteDataset | InputError
    changes: Shown = {}
    try:
        dataset, changes = recall(read_dataset(consent.experiment, consent.name, given))
    except InputError as error:
        dataset = error

    def examine(expected: Expected) -> Review:
        if isinstance(dataset, SiteDataset):
            return review_site(dataset, expected)
        source = settings.source if given is None else given
        return review_unread(dataset, source, consent.name, settings, expected)

    review = examine(Expected(declared(settings) if settings.schema else None))
    shown: Shown = {"site": consent.name, "coordinator": invite.url, "notices": [], "told": None}
    shown["check_leaves"] = [own.words for own in list_declarations(scope) if own.kind == "check"]
    if isinstance(dataset, SiteDataset) and not review.list_words(fails=True):
        shown |= preview(consent, dataset) | changes
    shown["asked"] = bool(agrees(shown | _show(review)))
    if shown["asked"]:
        with TemporaryDirectory() as folder, TaskClient(invite, Path(folder), print) as link:
            try:
                if not settings.schema:
                    review = examine(_parse_expected(link.check()))
                report = _make_report(review, scope).model_dump(exclude_defaults=True)
                link.check(DisclosureGate(scope).release({"kind": "check"}, report))
                shown["told"] = report
            except Outage as outage:
                reason = f"{invite.url} is out of reach ({str(outage).rstrip('.')})"
                shown["notices"].append(f"{reason}, so it was not told. Check again later.")
    shown |= _show(review)
    shown["notices"] = [own for own in shown["notices"] if own not in shown["warnings"]]
    if shown["problems"]:
        raise CheckFailed(" ".join(shown["problems"]), shown)
    return shown


def _show(review: Review) -> Shown:
    problems, warnings = review.list_words(fails=True), review.list_words(fails=False)
    found = {"ready": not problems, "problems": problems, "warnings": warnings}
    return found | {"columns": review.columns}


def _parse_expected(answer: Any) -> Expected:
    try:
        usual = {str(name): UsualColumn(*own) for name, own in answer["usual"].items()}
        return Expected(answer["encoding"] and Encoding.from_json(answer["encoding"]), usual)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            "The coordinator's answer to a check is malformed. Check that both sides run the same "
            "version of unalike."
        ) from None


def _make_report(review: Review, scope: Scope) -> CheckReport:
    """Under privacy it says no more than a site shows by joining or not."""
    findings = list(dict.fromkeys(review.findings.values()))[:MOST_COLUMNS]
    if scope.noise:
        fails = any(own.fails for own in findings)
        return CheckReport(findings=[Finding(kind="file", fails=True)] * fails)
    named = scope.surveyed and len(review.kinds) <= MOST_COLUMNS
    return CheckReport(columns=review.kinds if named else {}, findings=findings)
