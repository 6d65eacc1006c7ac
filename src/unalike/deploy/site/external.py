"""A site that was left out of a fold scores that fold's model on all its rows."""

from pathlib import Path

from unalike.core.errors import InputError, without_cells
from unalike.core.files import read_json, write_json
from unalike.core.messages import Message
from unalike.core.results import ExternalScore
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import SiteDataset
from unalike.deploy.protocol.scores import SharedExternal
from unalike.deploy.protocol.tasks import ExternalTask
from unalike.deploy.site.consent import Consent
from unalike.engine.plan import make_plan
from unalike.study.strangers import score_strangers

FILE = "external.json"


def score_left_out(
    task: ExternalTask, welcome: Message, dataset: SiteDataset, consent: Consent, work: Path
) -> SharedExternal | None:
    """What may leave of its score. That is worked out once, so that no one can probe the rows."""
    if not (path := work / FILE).exists():
        encoding = Encoding.from_json(task.encoding)
        experiment = consent.check_training(task.settings, task.model, encoding.task)
        try:
            rows = dataset.in_fold(left_out=True).prepared(encoding).rows
            plan = make_plan(experiment, encoding.task, consent.code.objects)
            found = score_strangers(plan, welcome, rows, encoding)[consent.name]
        except InputError as error:
            found = ExternalScore.lacking(without_cells(str(error)))
        work.mkdir(parents=True, exist_ok=True)
        write_json(path, found.but(training=task.training).plain())
    if not consent.shares_scores:
        return None
    found = ExternalScore(**read_json(path))
    if (found.people or 0) < dataset.min_count:
        return SharedExternal()
    # With the count of rows, the rate observed would tell how few people a class has.
    rate = (found.calibration or {}).get("observed", 0)
    if min(rate, 1 - rate) * (found.people or 0) < dataset.min_count:
        found = found.but(calibration=None)
    return SharedExternal.model_validate(found.plain())


def read_own_score(work: Path, name: str) -> dict[str, ExternalScore]:
    path = work / FILE
    return {name: ExternalScore(**read_json(path))} if path.exists() else {}
