import numpy as np
import pytest
from deploy.light.linear_site import EXPERIMENT, ROWS, WEIGHT, Logistic, X, ask, site

from unalike import InputError
from unalike.deploy.https.payloads import EMPTY, STATE_LOST
from unalike.engine.requests import NOT_FINITE
from unalike.light import Mapped


def changed(**names):
    def build(brief):
        own = Logistic(brief)
        own.names = own.names | {"head.weight": names["weight"]} if names else {}
        return own

    return build


class Doubling(Logistic):
    def train(self, x, y, seed):
        self.weights["kernel"] *= 2


def test_the_update_is_in_the_runs_layout_though_the_trainer_works_in_place(tmp_path):
    _, reply = ask(site(tmp_path, Doubling))
    assert reply == {"update/head.weight": WEIGHT["model/head.weight"].tolist()}


def test_a_buffer_travels_as_its_value_and_a_tensor_that_is_passed_over_not_at_all(tmp_path):
    def build(brief):
        own = Doubling(brief)
        own.names = {"head.weight": Mapped("kernel", (1, 0), buffer=True), "steps": None}
        return own

    _, reply = ask(site(tmp_path, build), message=WEIGHT | {"model/steps": np.array(3)})
    assert reply == {"buffers/head.weight": (2 * WEIGHT["model/head.weight"]).tolist()}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_state_counts_only_once_a_task_names_it(tmp_path, restarts):
    first = site(tmp_path)

    def scored(version):
        return ask(site(tmp_path) if restarts else first, "@validation", 9, version, (0, 1, 2))

    before = scored(0)
    assert ask(first, tick=1)[0]["wrote_state"]
    after = scored(1)
    ask(first, tick=2, version=1, keep=(0, 1))
    assert before != after != scored(2)
    assert (scored(0), scored(1)) == (before, after)


def test_a_damaged_state_is_never_trained_from(tmp_path):
    ask(own := site(tmp_path), tick=1)
    for path in (own.client.work / "method").glob("[01].safetensors"):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert ask(own, tick=2, version=1, keep=(0, 1))[0]["fault"] == STATE_LOST
    with pytest.raises(InputError, match="damaged"):
        ask(own, tick=1)


def test_only_the_versions_to_keep_stay(tmp_path):
    own = site(tmp_path)
    for tick in (1, 2, 3, 4):
        ask(own, tick=tick, version=tick - 1, keep=(0, 1, tick - 1))
    assert sorted(path.stem for path in (own.client.work / "method").iterdir()) == list("0134")


def test_a_diverged_site_sends_the_fault_that_the_engine_knows_and_recovers(tmp_path):
    own, huge = site(tmp_path, Doubling), {"model/head.weight": np.full((2, 3), np.inf, "f")}
    with np.errstate(all="ignore"):
        assert ask(own, message=huge) == ({"fault": NOT_FINITE}, {})
    assert ask(own)[0]["wrote_state"]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (changed(), r'names lack: "head.weight" \(2, 3\)'),
        (changed(weight="kernel"), r"first is \(2, 3\) and the second \(3, 2\)"),
        (changed(weight=Mapped("kernel", (0, 1, 2))), "Mend the model, or the axes"),
        (changed(weight="kernl"), r"get\(\) does not give"),
    ],
)
def test_a_wrong_map_is_named_and_the_site_goes_on_once_it_is_mended(tmp_path, build, words):
    with pytest.raises(InputError, match=words):
        ask(site(tmp_path, build))
    assert ask(site(tmp_path))[0]["trained"]


def test_half_precision_weights_whose_sum_overflows_are_finite(tmp_path):
    def build(brief):
        own = Logistic(brief)
        own.weights["scales"] = np.full(8, 60_000, np.float16)
        return own

    assert "fault" not in ask(site(tmp_path, build))[0]


def test_changed_rows_are_refused_after_a_restart(tmp_path):
    site(tmp_path)
    with pytest.raises(InputError, match="rows changed"):
        ask(site(tmp_path, rows=ROWS | {"train": (X + 1, ROWS["train"][1])}))


def test_what_the_site_did_not_agree_to_is_refused(tmp_path):
    own = site(tmp_path)
    with pytest.raises(InputError, match="no part of the run"):
        ask(own, op="@test")
    with pytest.raises(InputError, match="malformed at training"):
        ask(own, training="../up")
    with pytest.raises(InputError, match="no part of the run"):
        own.answer({"kind": "survey", "op": "count"}, EMPTY)
    with pytest.raises(InputError, match="not among this site's"):
        ask(own, settings=EXPERIMENT | {"method": {"name": "fedavg"}})


def few(count):
    return {split: (x[:count], y[:count]) for split, (x, y) in ROWS.items()}


def test_with_under_ten_people_it_only_receives_unless_it_masks(tmp_path):
    head, reply = ask(site(tmp_path, rows=few(9)))
    assert (head["withheld"], head["wrote_state"], reply) == (True, True, {})
    head, reply = ask(site(tmp_path, rows=few(9), masked=["fedper"]))
    assert ("withheld" in head, reply) == (False, {})


@pytest.mark.parametrize(("count", "told"), [(4, [1, 0, 0]), (5, [5, 5, 5])])
def test_counts_and_validation_sums_need_five_people(tmp_path, count, told):
    own = site(tmp_path, rows=few(count))
    hello, _ = own.answer({"kind": "hello"}, EMPTY)
    assert [hello[split] for split in ("train", "validation", "test")] == told
    assert any(ask(own, "@validation")[1]["validation/sums"]) == (count == 5)
