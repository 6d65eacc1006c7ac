"""How long a run with a deadline waits for a dead site, on a clock that the test turns."""

from types import SimpleNamespace

import pytest

from unalike.config.reading import experiment_from
from unalike.deploy.coordinator import dispatcher as dispatching
from unalike.deploy.coordinator.dispatcher import TaskDispatcher
from unalike.deploy.https import mailbox
from unalike.deploy.https.payloads import EMPTY, Payload
from unalike.engine.transport import Cutoff
from unalike.study.progress import Progress


class Sites(mailbox.Mailbox):
    """Each takes its task at once, and answers after its `seconds`. One that has none is dead."""

    def __init__(self):
        super().__init__()
        self.now, self.active, self.seconds, self._taken = (
            0.0,
            [*"abcd"],
            dict.fromkeys("abcd", 0),
            {},
        )

    def collect(self, timeout):
        self.now += timeout
        assert self.now < 1000, "it waits for ever"
        for site, seconds in self.seconds.items():
            self.queue(site).touch()
            for task in list(self.queue(site).tasks.values()):
                task.fetches = 1
                if self.now >= self._taken.setdefault(task.id, self.now) + seconds:
                    self.accept(task, Payload.of({}, EMPTY), 0)
        return super().collect(0)


@pytest.fixture
def run(monkeypatch):
    """A dispatcher with a deadline of 1 s, whose four sites have all answered once."""
    sites = Sites()
    for module in (dispatching, mailbox):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: sites.now))
    experiment = experiment_from({"schedule": {"kind": "deadline", "deadline": 1}})
    dispatcher = TaskDispatcher(sites, experiment, False, Progress(False))

    def ask(names, wait=dispatcher.wait, *more):
        """Who answered, and how long it took."""
        start = sites.now
        answers = wait({name: dispatcher.send(name, {}, print) for name in names}, *more)
        return "".join(sorted(answers)), sites.now - start

    ask("abcd")
    return SimpleNamespace(
        sites=sites,
        ask=ask,
        dispatcher=dispatcher,
        train=lambda names, quorum: ask(
            names, dispatcher.wait_until, Cutoff(1, quorum, len(names))
        ),
    )


def test_a_dead_site_costs_a_round_its_deadline_and_the_end_a_minute(run):
    del run.sites.seconds["d"]
    rounds = [(run.train("abcd", 2), run.ask("abcd")) for _ in range(4)]
    assert {answered for own in rounds for answered, _ in own} == {"abc"}
    seconds = [training[1] + validation[1] for training, validation in rounds]
    assert seconds[0] < 6 and max(seconds[1:]) < 1.5
    assert run.ask("abcd", run.dispatcher.wait_patiently, 60) == ("abc", pytest.approx(60, abs=1))


def test_a_cohort_that_a_dead_site_keeps_from_its_quorum_is_given_up(run):
    del run.sites.seconds["d"]
    assert run.train("d", 1) == ("", pytest.approx(5, abs=0.5))
    assert run.train("cd", 2) == ("c", 1)


def test_a_cohort_whose_site_dies_at_work_is_given_up_but_slow_sites_get_their_turn(run):
    run.sites.seconds["d"] = float("inf")
    assert run.train("d", 1) == ("", pytest.approx(30, abs=1))
    run.sites.seconds["c"] = 150
    assert [run.train("c", 1)[0] for _ in range(2)] == ["", "c"]


def test_no_round_is_spent_while_too_few_sites_are_alive_for_any_quorum(run):
    run.sites.seconds = {"a": 0}
    with pytest.raises(AssertionError, match="for ever"):
        run.train("abcd", 2)
