import numpy as np
import pytest
import safetensors.torch
import torch

from unalike.core.messages import decode, digest, encode, finite

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def drawn(seed):
    draw = np.random.default_rng(seed)

    def tensor():
        shape = draw.integers(0, 4, draw.integers(0, 5)).tolist()
        values = torch.tensor(draw.uniform(0, 9, shape)).to(DTYPES[draw.integers(len(DTYPES))])
        return values.transpose(0, 1) if len(shape) > 1 else values

    return {c: {name: tensor() for name in ("a.b", "é/x", '"')} for c in ("update", "buffers")}


def flat(message):
    return {f"{c}/{name}": t.contiguous() for c, own in message.items() for name, t in own.items()}


@pytest.mark.parametrize("seed", range(25))
def test_the_encoding_is_safetensors_both_ways(seed):
    message = drawn(seed)
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(safetensors.torch.load(encode(message)), flat(message), **exactly)
    torch.testing.assert_close(decode(safetensors.torch.save(flat(message))), message, **exactly)


def test_a_message_cut_short_is_not_read():
    with pytest.raises(ValueError, match="bytes"):
        decode(encode({"update": {"w": torch.ones(4)}})[:-1])


def test_a_digest_sees_values_names_and_shapes_but_not_order():
    a, b = torch.arange(4.0), torch.ones(2)
    assert digest({"a": a, "b": b}) == digest({"b": b.clone(), "a": a})
    others = [{"a": a + 1e-6, "b": b}, {"c": a, "b": b}, {"a": a.view(2, 2), "b": b}]
    assert len({digest(tensors) for tensors in [{"a": a, "b": b}, *others]}) == 4


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_one_bad_value_is_found(value):
    message = {"update": {"n": torch.tensor(3), "w": torch.zeros(100)}}
    assert finite(message)
    message["update"]["w"][57] = value
    assert not finite(message)
