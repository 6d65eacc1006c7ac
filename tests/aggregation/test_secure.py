import math
import random

import numpy as np
import pytest
import torch
from Crypto.Protocol.SecretSharing import Shamir

from unalike.aggregation.secure.double_masking import (
    SECURE_CHANNEL,
    Declined,
    KeyPair,
    Masker,
    add_own_mask,
    add_pair_mask,
    as_bytes,
    as_rows,
    as_tensor,
    most_reply_bytes,
    secure_sum,
)
from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.sums import TooFew
from unalike.aggregation.secure.vector import NARROW, Vector, parse_specs, terms_of
from unalike.core.channels import Channel, Inbox
from unalike.core.messages import decode, encode
from unalike.disclosure.declarations import STAGES

KEYS, SHARES, MASKED, UNMASK = STAGES


class Cohort:
    """Clients behind the wire's encoding. `drops` gives the stage from which one is silent."""

    def __init__(self, inputs, least=3, drops=None, spoil=None):
        self.inputs, self.least, self.drops, self.spoil = inputs, least, drops or {}, spoil or {}
        self.maskers = {name: Masker(name, *own, least) for name, own in inputs.items()}
        self.asked, self.replies, self.declined = {}, {}, {}

    def converse(self, stage, questions):
        self.asked[stage], self.replies[stage] = questions, {}
        for name, question in questions.items():
            if self.drops.get(name) == stage:
                continue
            try:
                content = encode(self.maskers[name].answer(stage, decode(encode(question))))
            except Declined as reason:
                self.declined[name] = str(reason)
                continue
            assert len(content) <= most_reply_bytes(stage, question)
            self.replies[stage][name] = reply = decode(content)
            self.spoil.get((name, stage), lambda tensors: None)(reply[SECURE_CHANNEL])
            yield name, reply

    def sum(self, converse=None):
        channels = {name: own[2] for name, own in self.inputs.items()}
        return secure_sum(converse or self.converse, channels, self.least)

    def check(self, without=(), converse=None):
        """Sum securely, and compare with the plain replies of all but `without`."""
        sums, inbox, declared = self.sum(converse), Inbox(), {}
        for name, (reply, weight, channels) in self.inputs.items():
            declared |= channels
            if name not in without:
                inbox.put(name, weight, reply, channels)
        assert sums.clients == inbox.clients
        assert sums.weight == pytest.approx(inbox.weight, rel=1e-14)
        assert sums.reduced.keys() == declared.keys()
        for channel, own in declared.items():
            plain = getattr(inbox, own.reduce)(channel)
            assert sums.reduced[channel].keys() == plain.keys()
            for name, tensor in plain.items():
                rtol = 2 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
                # The least weight in these tests is 1e-4, with a per-name share.
                atol = NARROW.step * 1e5 if own.reduce == "mean" else NARROW.step * 100
                found = sums.reduced[channel][name]
                assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
                assert torch.allclose(found.double(), tensor.double(), rtol=rtol, atol=atol)
        return sums

    def until(self, stage):
        """A masker that has answered all before `stage`, and the question that comes next."""
        self.drops = dict.fromkeys(self.inputs, stage)
        with pytest.raises(TooFew):
            self.sum()
        return self.maskers["0"], self.asked[stage]["0"]


def alike(values, weights=None, reduce="mean", declared=True):
    return {
        str(i): ({"x": {"w": w}}, weight, {"x": Channel({"w": w} if declared else None, reduce)})
        for i, (w, weight) in enumerate(zip(values, weights or range(1, len(values) + 1)))
    }


def simple(clients):
    return alike([torch.arange(3.0) + i for i in range(clients)])


def of_every_form(rng, scale):
    def drawn(like):
        return torch.from_numpy(np.array(rng.normal(size=like.shape) * 5)).to(like.dtype)

    def some(like):
        return {name: drawn(tensor) for name, tensor in like.items() if rng.random() < 0.7}

    model = {
        "w": torch.zeros(2, 3),
        "half": torch.zeros(2, dtype=torch.bfloat16),
        "double": torch.zeros(2, dtype=torch.float64),
        "batches": torch.tensor(0),
        "empty": torch.zeros(0, 2),
        f"own/{rng.integers(3)}": torch.zeros(2),
    }
    width = int(rng.integers(1, 5))
    slices = {"w": torch.zeros(width + 1, width), "gain": torch.tensor(0.0)}
    classes = dict.fromkeys("ab", torch.zeros(2))
    counts = {"n": torch.zeros(3, dtype=torch.int32), "x": torch.zeros(2, dtype=torch.float64)}
    channels = {
        "model": Channel(model | {"never": torch.zeros(2)}),
        "slices": Channel(slices, sliced=True),
        "summed slices": Channel(slices, "sum", sliced=True),
        "prototypes": Channel(classes, weights="shares"),
        "shares": Channel(dict.fromkeys(classes, torch.tensor(0.0))),
        "counts": Channel(counts, "sum"),
        "scores": Channel(None),
        "open slices": Channel(None, sliced=True),
        "unused": Channel(classes),
    }
    sent = slices | {"w": torch.zeros(int(rng.integers(width + 1)), width)}
    prototypes = some(classes)
    reply = {
        "model": some(model),
        "slices": some(sent),
        "summed slices": some(sent),
        "prototypes": prototypes,
        "shares": {name: torch.tensor(rng.uniform(0.1, 1)) for name in prototypes},
        "scores": some({"public": torch.zeros(4, 2)}),
        "open slices": some(sent),
    }
    reply["shares"] = {name: share.float() for name, share in reply["shares"].items()}
    if rng.random() < 0.7:
        reply["counts"] = some(counts)
    return reply, scale * rng.uniform(1, 9) * (rng.random() < 0.9), channels


@pytest.mark.parametrize(
    ("clients", "seed"),
    [(3, 0), (3, 1), (4, 2), (4, 3), (7, 4), (10, 5), (21, 6)]
    + [pytest.param(n, seed, marks=pytest.mark.slow) for n in (5, 20, 50) for seed in range(4)],
)
def test_it_equals_the_plain_inbox_whenever_clients_drop(clients, seed):
    rng = np.random.default_rng(seed)
    scale = (1e-3, 1, 1e8)[seed % 3]
    inputs = {str(i): of_every_form(rng, scale) for i in range(clients)}
    gone = rng.permutation(clients)[: clients * 3 // 10]
    drops = {str(i): STAGES[(seed + turn) % 4] for turn, i in enumerate(gone)}
    Cohort(inputs, drops=drops).check([name for name, at in drops.items() if at != UNMASK])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("clients", [4, pytest.param(21, marks=pytest.mark.slow)])
def test_all_the_tolerated_dropouts_may_come_at_one_stage(clients, stage):
    drops = dict.fromkeys(map(str, range(clients * 3 // 10)), stage)
    Cohort(simple(clients), drops=drops).check(drops if stage != UNMASK else ())


def test_a_sum_of_no_channels_gives_the_weight():
    assert Cohort({name: ({}, 0.5, {}) for name in "abc"}).check().weight == 1.5


def test_the_result_does_not_depend_on_the_masks_or_the_seed():
    cohorts = []
    for _ in range(2):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        cohorts.append(Cohort(simple(3)))
    assert encode(cohorts[0].sum().reduced) == encode(cohorts[1].sum().reduced)
    for stage in STAGES:
        assert len({encode(cohort.replies[stage]["0"]) for cohort in cohorts}) == 2


def test_table_statistics_keep_float64_accuracy():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 100)) * 10.0 ** np.arange(-50, 50)
    values[:, 0], values[:, 1] = 0, [1e40, 1e-30, -1e40, 0]
    sums = Cohort(alike(list(torch.from_numpy(values)), reduce="sum")).sum()
    exact = [math.fsum(column) for column in values.T]
    np.testing.assert_allclose(sums.reduced["x"]["w"], exact, rtol=3e-16, atol=0)


def test_large_sites_do_not_overflow():
    Cohort(alike([torch.tensor([1e6, -1e6, 1e-6])] * 4, [1e10] * 4)).check()


@pytest.mark.parametrize(
    ("value", "weight"),
    [(1e9, 1e8), (-NARROW.limit, 1), (math.nan, 1), (math.inf, 0), (0.0, math.inf)],
)
def test_a_client_out_of_range_declines_and_the_rest_are_summed(value, weight):
    cohort = Cohort(alike([torch.tensor(value), *torch.ones(3)], [weight, 1, 2, 3]))
    cohort.check(without=["0"])
    assert "range" in cohort.declined["0"]


@pytest.mark.parametrize("stage", STAGES[:3])
@pytest.mark.parametrize(("clients", "least", "gone"), [(3, 3, 1), (7, 3, 3), (7, 7, 1)])
def test_below_the_threshold_nothing_more_is_asked(clients, least, gone, stage):
    cohort = Cohort(simple(clients), least, dict.fromkeys(map(str, range(gone)), stage))
    with pytest.raises(TooFew, match=f"{clients - gone} left, and {clients - gone + 1} needed"):
        cohort.sum()
    assert list(cohort.asked)[-1] == stage


@pytest.mark.parametrize("clients", [0, 2])
def test_too_few_participants_are_asked_nothing(clients):
    cohort = Cohort(simple(clients))
    with pytest.raises(TooFew):
        cohort.sum()
    assert not cohort.asked


def test_too_few_shares_recover_nothing():
    with pytest.raises(TooFew, match="2 left, and 3 needed"):
        Cohort(simple(4), drops=dict.fromkeys("01", UNMASK)).sum()


def told_of_drops(masker, question, count):
    left = question[SECURE_CHANNEL]["left"].clone()
    left[[node for node in masker._neighbourhood if node != masker._node][:count]] = False
    return {SECURE_CHANNEL: question[SECURE_CHANNEL] | {"left": left}}


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_client_enforces_the_threshold_itself(stage):
    masker, question = Cohort(simple(7)).until(stage)
    with pytest.raises(Declined, match=r"4 clients are left.*5 are needed"):
        masker.answer(stage, told_of_drops(masker, question, 3))


def test_a_client_enforces_its_own_least():
    cohort = Cohort(simple(3), least=4)
    cohort.least = 3
    with pytest.raises(TooFew):
        cohort.sum()
    assert "4 are needed" in cohort.declined["0"]


def test_a_client_will_not_be_cut_off_from_its_neighbours():
    masker = Masker("0", {}, 1.0, {}, 3)
    question = {
        SECURE_CHANNEL: {"left": torch.ones(200, dtype=torch.bool), "seat": torch.tensor(0)}
    }
    masker.answer(KEYS, question)
    with pytest.raises(Declined, match="holders"):
        masker.answer(SHARES, told_of_drops(masker, question, 50))


def test_a_server_that_asks_for_both_shares_of_a_peer_is_declined():
    masker, question = Cohort(simple(4)).until(UNMASK)
    masker.answer(UNMASK, question)
    with pytest.raises(Declined, match="twice"):
        masker.answer(UNMASK, told_of_drops(masker, question, 1))


def test_a_client_that_dropped_cannot_be_brought_back():
    masker, question = Cohort(simple(4)).until(SHARES)
    masker.answer(SHARES, told_of_drops(masker, question, 1))
    with pytest.raises(Declined, match="had dropped"):
        masker.answer(MASKED, question)


def test_the_same_question_gets_the_same_answer():
    cohort = Cohort(simple(3))
    cohort.sum()
    cohort.inputs["0"][0]["x"]["w"] += 1
    for stage in STAGES:
        again = cohort.maskers["0"].answer(stage, cohort.asked[stage]["0"])
        assert encode(again) == encode(cohort.replies[stage]["0"])


@pytest.mark.parametrize("stage", [MASKED, UNMASK, "train"])
def test_a_question_out_of_order_is_declined(stage):
    masker, question = Cohort(simple(3)).until(SHARES)
    with pytest.raises(Declined, match="order"):
        masker.answer(stage, question)


@pytest.mark.parametrize("stage", STAGES)
def test_a_malformed_question_is_declined(stage):
    masker, question = Cohort(simple(3)).until(stage)
    for name, tensor in question[SECURE_CHANNEL].items():
        for wrong in (tensor.float(), tensor.reshape(-1)[:1], as_tensor(b"[]")):
            with pytest.raises(Declined):
                masker.answer(stage, {SECURE_CHANNEL: question[SECURE_CHANNEL] | {name: wrong}})
    with pytest.raises(Declined):
        masker.answer(stage, {})


def announcing(text):
    return lambda tensors: tensors.update(entries=as_tensor(text.encode()))


def each(change):
    return lambda tensors: tensors.update({name: change(t) for name, t in tensors.items()})


@pytest.mark.parametrize(
    ("stage", "spoil"),
    [
        *((stage, dict.clear) for stage in STAGES),
        *((stage, each(torch.Tensor.float)) for stage in STAGES),
        *((stage, each(lambda tensor: tensor[1:])) for stage in STAGES),
        (KEYS, lambda tensors: tensors["keys"][:32].zero_()),
        (KEYS, lambda tensors: tensors["keys"][32:].zero_()),
        (KEYS, announcing("[" * 5000)),
        (KEYS, announcing("[]" + " " * 70_000)),
        (KEYS, announcing('[["x","w","float32",[4],"mean",false]]')),
        (KEYS, announcing('[["x","w","float64",[3],"mean",false]]')),
        (KEYS, announcing('[["x","v","float32",[-1],"mean",false]]')),
        (KEYS, announcing('[["x","v","float32",[0,100000,100000],"mean",false]]')),
        (KEYS, announcing('[["x","v","complex64",[3],"mean",false]]')),
        (KEYS, announcing('[["y","w","float32",[3],"mean",false]]')),
        (UNMASK, each(torch.bitwise_not)),
    ],
)
def test_a_malformed_reply_is_a_dropout(stage, spoil):
    inputs = alike(list(torch.arange(12.0).view(4, 3)), declared=False)
    Cohort(inputs, spoil={("0", stage): spoil}).check(["0"] if stage != UNMASK else ())


def test_shares_that_were_altered_on_the_way_are_passed_over():
    Cohort(simple(4), spoil={("0", SHARES): lambda tensors: tensors["sealed"][0].add_(1)}).check()


def test_a_repeated_or_unasked_reply_counts_for_nothing():
    cohort = Cohort(simple(3))

    def echoing(stage, questions):
        for name, reply in cohort.converse(stage, questions):
            yield from [("stranger", reply), (name, reply), (name, reply)]

    cohort.check(converse=echoing)


def uniformity(vector):
    """The p-value of a chi-squared test on each of the eight bytes of a ring element."""
    from scipy.stats import chi2

    counts = np.array([np.bincount(b, minlength=256) for b in vector.view("u1").reshape(-1, 8).T])
    expected = len(vector) / 256
    return chi2.sf(((counts - expected) ** 2 / expected).sum(), 8 * 255)


@pytest.mark.parametrize("late", [False, True])
def test_the_servers_view_of_one_client_is_uniform(late):
    """`late`: the vector arrives after the client was counted out, and its pair seed recovered."""
    inputs = alike(list(torch.randn(4, 10_000, generator=torch.Generator().manual_seed(0))))
    cohort = Cohort(inputs, drops={"0" if late else "1": MASKED})
    cohort.sum()
    graph, question = graph_for(4), cohort.asked[MASKED]["0"]
    nodes = {name: int(asked[SECURE_CHANNEL]["seat"]) for name, asked in cohort.asked[KEYS].items()}
    keys = {
        name: as_bytes(r[SECURE_CHANNEL]["keys"])[:32] for name, r in cohort.replies[KEYS].items()
    }

    def recovered(dealer):
        shares = []
        for holder, reply in cohort.replies[UNMASK].items():
            row = as_rows(reply[SECURE_CHANNEL]["shares"])[
                graph.place(nodes[dealer], of=nodes[holder])
            ]
            shares.append((graph.place(nodes[holder], of=nodes[dealer]) + 1, row))
        return Shamir.combine(shares)

    def remove_pair_mask(seed, public, other):
        secret = KeyPair(seed).secret_with(public)
        add_pair_mask(view, secret, nodes[other], nodes["0"])

    view = cohort.maskers["0"].answer(MASKED, question)[SECURE_CHANNEL]["vector"].numpy()
    assert uniformity(view) > 1e-9
    if late:
        for other in "123":
            remove_pair_mask(recovered("0"), keys[other], other)
    else:
        add_own_mask(view, recovered("0"), -1)
        remove_pair_mask(recovered("1"), keys["0"], "1")
    assert uniformity(view) > 1e-9

    # The seeds that the server lacks are all that stands between it and the plain vector.
    if late:
        add_own_mask(view, cohort.maskers["0"]._own_seed, -1)
    else:
        for other in "23":
            remove_pair_mask(cohort.maskers["0"]._pair_seed, keys[other], other)
    form = Vector(parse_specs(as_bytes(question[SECURE_CHANNEL]["entries"])))
    assert np.array_equal(view, form.encode(terms_of(*inputs["0"]), inputs["0"][1]))
    assert uniformity(view) < 1e-9
