import itertools
import math

import numpy as np
import pytest
import torch

from unalike.aggregation.compression import (
    BitReader,
    Codec,
    DecodeError,
    pack_numbers,
    pack_positions,
)
from unalike.config.experiment import Compression
from unalike.core.vectors import flat

STAGES = {"rank": 2, "random_k": 0.5, "top_k": 0.3, "bits": 3}
CHAINS = [
    {key: STAGES[key] for key in keys}
    for count in range(1, 5)
    for keys in itertools.combinations(STAGES, count)
]
SHAPES = {"conv": (6, 2, 3, 3), "fc": (20, 30), "bias": (20,), "one": (), "none": (0, 4)}
every_chain = pytest.mark.parametrize("chain", CHAINS, ids="+".join)


def drawn(shapes=SHAPES, seed=0, dtype=torch.float32):
    draw = np.random.default_rng(seed)
    return {n: torch.tensor(draw.standard_normal(s), dtype=dtype) for n, s in shapes.items()}


def codec(like, key=(0,), sliced=False, **chain):
    return Codec(Compression(**chain), like, key, sliced)


def through(tensors, **chain):
    own = codec(tensors, **chain)
    return own.unpack(own.pack(tensors))


def test_numbers_and_positions_come_back_in_about_their_entropy():
    draw = np.random.default_rng(0)
    for width, count in itertools.product(range(1, 9), (0, 1, 13)):
        values = draw.integers(2**width, size=count)
        assert len(packed := pack_numbers(values, width)) == math.ceil(count * width / 8)
        assert BitReader(packed).read_numbers(count, width).tolist() == values.tolist()
    for among in (1, 7, 1000, 50_000):
        for share in (0.001, 0.01, 0.1, 0.3, 0.5):
            count = math.ceil(share * among)
            chosen = np.sort(draw.choice(among, count, replace=False))
            reader = BitReader(packed := pack_positions(chosen, among))
            assert reader.read_positions(count, among).tolist() == chosen.tolist()
            reader.end()
            assert 8 * len(packed) <= math.log2(math.comb(among, count)) + 0.7 * count + 24


@every_chain
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_chain_keeps_names_shapes_and_types_in_fewer_bytes(chain, dtype):
    like = drawn(dtype=dtype) | {"steps": torch.tensor(7)}
    sent = {name: own for name, own in like.items() if name != "bias"}
    packed = codec(like, **chain).pack(sent)
    back = codec(like, **chain).unpack(packed)
    del sent["steps"]
    assert {n: (t.shape, t.dtype) for n, t in back.items()} == {
        n: (t.shape, t.dtype) for n, t in sent.items()
    }
    assert len(packed) < 0.55 * flat(sent).nbytes and flat(back) @ flat(sent) > 0
    assert not flat(through({"fc": torch.zeros(20, 30)}, **chain)).any()
    assert through({"none": torch.zeros(0, 4)}, **chain)["none"].shape == (0, 4)
    assert codec(like, **chain).unpack(codec(like, **chain).pack({})) == {}


@every_chain
def test_the_error_is_never_longer_than_the_input(chain):
    """Error feedback diverges otherwise. Heavy tails and thin matrices are the hard cases."""
    draw = np.random.default_rng(1)
    for _ in range(25):
        shape = (int(draw.integers(3, 12)), int(draw.integers(8, 200)))
        sent = {"w": torch.tensor(draw.standard_t(draw.uniform(0.7, 5), shape)).float()}
        own = chain | ({"bits": int(draw.integers(1, 4))} if "bits" in chain else {})
        assert (through(sent, **own)["w"] - sent["w"]).norm() <= sent["w"].norm() * (1 + 1e-5)


def test_signs_of_the_factors_of_a_nearly_flat_matrix_do_not_overshoot():
    vectors = drawn({"left": (40, 1), "right": (1, 50), "rest": (40, 50)})
    sent = {"w": vectors["left"] @ vectors["right"] + 1e-3 * vectors["rest"]}
    sent["bias"] = 10 * vectors["left"].flatten()
    for scale in (0.01, 1, 100):
        own = {name: scale * tensor for name, tensor in sent.items()}
        assert (flat(through(own, rank=8, bits=1)) - flat(own)).norm() < flat(own).norm()


def test_top_k_is_torchs_over_all_tensors_at_once():
    sent = drawn()
    values = flat(sent)
    kept = values.abs().topk(math.ceil(0.1 * len(values))).indices
    wanted = torch.zeros_like(values).index_copy(0, kept, values[kept])
    assert torch.equal(flat(through(sent, top_k=0.1)), wanted)


def test_low_rank_is_the_truncated_svd_and_leaves_torchs_generator_alone():
    left, _, right = torch.linalg.svd(drawn({"w": (30, 40)})["w"].double(), full_matrices=False)
    values = 0.7 ** torch.arange(30).double()
    sent, state = {"w": (left * values @ right).view(30, 4, 10)}, torch.get_rng_state()
    best = left[:, :3] * values[:3] @ right[:3]
    torch.testing.assert_close(through(sent, rank=3)["w"].flatten(1), best, atol=1e-5, rtol=0)
    assert len(codec(sent, rank=3).pack(sent)) == 1 + 8 * 3 * (30 + 40)
    assert torch.equal(state, torch.get_rng_state())


def test_random_k_sends_no_positions_and_gives_every_entry_its_turn():
    sent = drawn({"w": (100,)})
    assert len(codec(sent, random_k=0.2).pack(sent)) == 1 + 4 * 20
    backs = torch.stack([through(sent, key=(i,), random_k=0.2)["w"] for i in range(200)])
    assert ((backs == 0) | (backs == sent["w"])).all()
    assert ((backs != 0).float().mean(0) - 0.2).abs().max() < 0.11


def test_quantisation_is_near_the_best_uniform_quantiser_of_a_gaussian():
    sent = drawn({"w": (256 * 20,)})
    errors = [float((through(sent, bits=b)["w"] - sent["w"]).square().mean()) for b in range(1, 9)]
    # A sign leaves 1 - 2 / pi of the variance, and the best three levels 0.19.
    assert errors[0] == pytest.approx(1 - 2 / math.pi, rel=0.05)
    assert errors[1] == pytest.approx(0.19, rel=0.1)
    assert all(less < more / 3 for more, less in itertools.pairwise(errors[1:]))
    assert len(codec(sent, bits=5).pack(sent)) == 1 + 20 * (4 + 256 * 5 // 8)


def test_a_tenth_in_eight_bits_is_over_twenty_times_smaller():
    sent = drawn({"w": (200, 250)})
    assert sent["w"].nbytes / len(codec(sent, top_k=0.1, bits=8).pack(sent)) > 20


@every_chain
def test_a_slice_travels_as_a_tensor_of_its_own_size_would(chain):
    whole = drawn()
    part = {"fc": whole["fc"][:9, :14], "bias": whole["bias"][:9]}
    own = codec(whole, sliced=True, **chain)
    torch.testing.assert_close(own.unpack(own.pack(part)), through(part, **chain))
    with pytest.raises(DecodeError, match="larger"):
        codec(part, sliced=True, **chain).unpack(own.pack({n: whole[n] for n in part}))


@every_chain
@pytest.mark.filterwarnings("error")
def test_damaged_bytes_give_the_declared_shapes_or_raise_garbled(chain):
    draw, sent = np.random.default_rng(2), drawn()
    for sliced in (False, True):
        own = codec(sent, sliced=sliced, **chain)
        packed = own.pack(sent)
        for wrong in (packed[:-1], packed[:0], packed.repeat(2), packed.float(), packed[None]):
            with pytest.raises(DecodeError):
                own.unpack(wrong)
        for _ in range(15):
            damaged = packed.clone()
            damaged[draw.integers(min(len(packed), 80), size=2)] = int(draw.integers(256))
            try:
                back = own.unpack(damaged)
            except DecodeError:
                continue
            assert all(tensor.numel() <= sent[name].numel() for name, tensor in back.items())
