"""A site's answer to each task: with PyTorch or without, over HTTPS or under Flower.

Whatever it needs after a crash is in files, so it can be made anew between any two tasks.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core.errors import InputError, quoted
from unalike.core.files import read_record, write_record
from unalike.core.messages import decode_checked, pieces
from unalike.core.metrics import RoundScore, improves, is_clearly_better, score_round
from unalike.core.tensor_files import header_of, is_sound, parse_header
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import EMPTY, STATE_LOST, Body
from unalike.deploy.https.task_client import Rejected, TaskClient
from unalike.deploy.protocol.tasks import Adopt, Hello, Mask, SurveyTask, Work, parse_head
from unalike.deploy.site.client import NotFinite, Reply, SiteClient, SiteTraining
from unalike.deploy.site.masks import SiteMasks
from unalike.disclosure.gate import DisclosureGate, not_agreed
from unalike.engine.requests import DELIVER, NOT_FINITE, VALIDATE

Say = Callable[[str], None]

# A site that has its results asks this long whether its last reply came through.
_LAST_PATIENCE = 30.0


class Site:
    """`folder` is the site's directory. `say` tells its operator, and `warn` the results too."""

    def __init__(self, client: SiteClient, folder: Path, say: Say, warn: Say | None = None) -> None:
        self.client, self._folder = client, folder
        self._say, self._warn = say, warn or say
        self._masks = SiteMasks(client.work, client.scope.min_sites)
        self._current: tuple[object, SiteTraining] | None = None

    def take_part(self, invite: Invite, hint: str | None = None) -> bool:
        """Answer tasks over HTTPS until the end. Returns whether the last reply was accepted.

        A refused update costs the site that round. With a `hint` of what to mend, it stops.
        """
        results, closed = self._folder / "results.json", False
        with TaskClient(invite, self._folder, self._say) as link:
            while not closed and (
                task := link.next(_LAST_PATIENCE if results.exists() else math.inf)
            ):
                head, body = self.answer(task.head, task.body)
                try:
                    closed = link.reply(task, head, body) and task.head["kind"] == "close"
                except Rejected as error:
                    if hint or task.head["kind"] != "work" or "fault" in head:
                        words = f"The coordinator refused this site's reply. {error} {hint or ''}"
                        raise InputError(words.rstrip()) from None
                    self._warn(f"The coordinator refused a reply. {error}")
                    with suppress(Rejected):
                        fault = {"fault": f"its reply was refused ({error})"[:500]}
                        link.reply(task, self._release(task.head, fault, EMPTY))
        if not results.exists():
            raise InputError(
                "The run has finished without this site, which came too late or was out of reach "
                "at the end. Ask the coordinator for another run."
            )
        return closed

    def answer(self, task: Mapping[str, Any], body: Body) -> tuple[dict[str, Any], Body]:
        """The reply as it leaves. Raises InputError for what this site has not agreed to."""
        try:
            head, content = self._dispatch(task, body)
            reply = Body.of(content, self._folder / "spool")
        except NotFinite:
            head, reply = {"fault": NOT_FINITE}, EMPTY
        if head.get("fault") == NOT_FINITE:
            self._say(f"Round {task['round']} does not count here: {NOT_FINITE}.")
        return self._release(task, head, reply), reply

    def _release(self, task: Mapping[str, Any], head: dict[str, Any], body: Body) -> dict[str, Any]:
        """The one way out."""
        scope = self._current[1].scope if self._current else self.client.scope
        entries = parse_header(header_of(body.path or body.read()))
        shapes = [(entry.key.partition("/")[0], entry.shape) for entry in entries]
        return DisclosureGate(scope).release(task, head, shapes)

    def _dispatch(self, task: Mapping[str, Any], body: Body) -> Reply:
        client, masks = self.client, self._masks
        match task.get("kind"):
            case "hello":
                return Hello(**client.describe(), key=masks.key.public).model_dump(), ()
            case "survey":
                asked = parse_head(SurveyTask, task)
                return {}, masks.mask_sum(*client.survey(asked.op, body, masks.key.seed), asked)
            case "adopt":
                self._current = None
                return client.adopt(parse_head(Adopt, task), body) | {"key": masks.key.public}, ()
            case "work":
                return self._work(parse_head(Work, task), body)
            case "mask":
                return masks.mask_held(parse_head(Mask, task), body, self._training_of)
            case "choose" if client.scope.chooses:
                return {}, masks.mask_sum(*client.choose(task), parse_head(SurveyTask, task))
            case "close":
                return {"shared": client.close(task, body)}, ()
        raise not_agreed(f"a task of the kind {quoted(task.get('kind'))}")

    def _training_of(self, task: Work) -> SiteTraining:
        key = task.training, task.settings, task.model
        if self._current is None or self._current[0] != key:
            self._current = key, self.client.open_training(task)
        return self._current[1]

    def _work(self, task: Work, message: Body) -> Reply:
        training, version = self._training_of(task), task.version
        history = RoundHistory.read(training.folder)
        _prune_states(training, {*task.keep, *history.versions})
        if task.op == DELIVER and task.store:
            version = history.choose_version(task.round, version)
        if version and not is_sound(state := training.state_file(version)):
            # The coordinator then takes the training back to its start, at every site.
            training.check_restart(task, state)
            self._say(f"{state} is missing or damaged, so that training starts again.")
            return {"fault": STATE_LOST}, ()
        done, content = training.run(task, version, message)
        head = done.model_dump(exclude_defaults=True)
        if done.fault or done.withheld:
            return head, ()
        if task.op == VALIDATE and task.own_round and content is not None:
            reply = decode_checked(b"".join(content), "numpy")
            sums, improved = reply["validation"]["sums"].tolist(), False
            if sums[0] and training.sign:
                improved = history.add(task.round, score_round(sums, training.sign), task.version)
            content = pieces(reply | {"improved": {"clients": np.array(improved, np.int64)}})
        if training.masked and (content is not None or task.group):
            said, content = self._masks.mask_or_hold(task, b"".join(content or ()), training)
            head |= said
        return head, content or ()


@dataclass
class RoundHistory:
    """How a site finds its own best round, where masks hide its validation sums from the server.

    `rounds` has each validated one's number, its score, and the version of the state.
    """

    path: Path
    rounds: list[tuple[int, RoundScore, int]]

    @classmethod
    def read(cls, folder: Path) -> "RoundHistory":
        path = folder / "readings.json"
        return cls(path, read_record(path, "rounds")[0] if path.exists() else [])

    def add(self, round: int, score: RoundScore, version: int) -> bool:
        """Whether it is the best so far. A round that is done again replaces its first entry."""
        self.rounds = [*(own for own in self.rounds if own[0] < round), (round, score, version)]
        write_record(self.path, {"rounds": self.rounds})
        return self._improvements[-1][0] == round

    @property
    def versions(self) -> list[int]:
        """The states to keep: the best, and the one before in case that round is undone."""
        return [version for _, _, version in self._improvements[-2:]]

    def choose_version(self, common_round: int, common_version: int) -> int:
        common = next((own for round, own, _ in self.rounds if round == common_round), None)
        for _, best, version in self._improvements[-1:]:
            if is_clearly_better(best, common):
                return version
        return common_version

    @property
    def _improvements(self) -> list[tuple[int, RoundScore, int]]:
        found: list[tuple[int, RoundScore, int]] = []
        for own in self.rounds:
            if improves(own[1], found[-1][1] if found else None):
                found.append(own)
        return found


def _prune_states(training: SiteTraining, keep: set[int]) -> None:
    training.states.mkdir(parents=True, exist_ok=True)
    for path in training.states.glob(f"{training.state_prefix}[1-9]*.safetensors"):
        if int(path.name.split(".")[-2]) not in keep:
            path.unlink()
