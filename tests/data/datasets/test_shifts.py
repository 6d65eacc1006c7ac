import numpy as np
import pytest
import torch
from scipy import ndimage

from unalike.core.errors import InputError
from unalike.data.rows import SPLITS

DRAW = np.random.default_rng(0)
IMAGES = DRAW.integers(60, 160, (600, 1, 9, 9), dtype=np.uint8), np.arange(600) % 4


@pytest.fixture
def pairs(ready):
    """For each client, its rows of all splits without and with the shift, as (x, y) each."""

    def pairs(shift, given=IMAGES, clients=4, keys=None, **options):
        plain = {"kind": "iid", "clients": clients}
        both = [
            ready(given, partition=partition, **keys or {}).rows
            for partition in (plain, plain | {"kind": shift} | options)
        ]
        assert np.array_equal(both[0].origin, both[1].origin)
        return [
            [
                [torch.cat([v[rows.span(client, s)] for s in SPLITS]) for v in (rows.x, rows.y)]
                for rows in both
            ]
            for client in range(clients)
        ]

    return pairs


def test_rotation_turns_each_group_a_quarter_further(pairs):
    for client, ((x, y), (turned, same)) in enumerate(pairs("rotation", clients=6)):
        np.testing.assert_allclose(turned, np.rot90(x, client % 4, (2, 3)), atol=1e-6)
        assert torch.equal(y, same)


def test_any_angle_agrees_with_scipy(pairs):
    oblong = IMAGES[0][..., :7], IMAGES[1]
    (x, _), (turned, _) = pairs("rotation", oblong, groups=2, strength=30)[1]
    expected = ndimage.rotate(x, 30, (2, 3), reshape=False, order=1, mode="grid-constant", cval=-1)
    np.testing.assert_allclose(turned, expected, atol=1e-5)


def test_noise_and_brightness_grow_with_the_client(pairs):
    for client, ((x, _), (noisy, _)) in enumerate(pairs("noise", strength=0.06)):
        assert float((noisy - x).std()) == pytest.approx(2 * 0.02 * client, rel=0.03)
    bright = pairs("brightness", strength=0.6, keys={"pixels": [0, 1]})
    for client, ((x, _), (lit, _)) in enumerate(bright):
        np.testing.assert_allclose(lit, (x + 0.2 * client).clamp(max=1), atol=1e-6)


def test_an_offset_moves_a_tables_numbers_and_nothing_else(pairs, people):
    keys = {"target": "ill", "ignore": ["site", "part"]}
    (x, _), (moved, _) = pairs("offset", people, 2, keys, strength=2)[1]
    distance, filled = (moved - x).abs(), x[:, 2] == 0
    np.testing.assert_allclose(distance[:, :2], np.c_[np.full(len(x), 2), 2 * filled], atol=1e-6)
    assert not filled.all() and not distance[:, 2:].any()


def test_no_two_groups_of_permuted_labels_agree_on_a_class(pairs):
    maps = [
        sorted(set(zip(y.tolist(), new.tolist())))
        for (_, y), (_, new) in pairs("permuted-labels", clients=6, groups=3)
    ]
    assert maps[:3] == maps[3:] and maps[0] == [(c, c) for c in range(4)]
    assert all(len(each) == 4 for each in maps) and len({*maps[0], *maps[1], *maps[2]}) == 12


def test_a_fifth_of_the_clients_have_reversed_labels(pairs):
    for client, ((_, y), (_, new)) in enumerate(pairs("reversed-labels", clients=10)):
        assert torch.equal(new, 3 - y if client in (4, 9) else y)
    (_, y), (_, new) = pairs("reversed-labels", (IMAGES[0], DRAW.normal(size=600)), 2)[1]
    assert torch.equal(new, -y)


def test_the_last_client_has_random_labels(pairs):
    kept = [float((y == new).float().mean()) for (_, y), (_, new) in pairs("random-labels")]
    assert kept[:3] == [1, 1, 1] and kept[3] == pytest.approx(0.25, abs=0.1)


def test_a_shift_joins_label_skew_and_follows_the_seed(ready):
    skew = {"kind": "dirichlet", "clients": 4}
    plain, first, again = (
        ready(IMAGES, partition=skew | more) for more in ({}, *[{"shift": "noise"}] * 2)
    )
    assert torch.equal(plain.rows.y, first.rows.y)
    assert plain.fingerprint != first.fingerprint == again.fingerprint


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        ({"kind": "rotation"}, "is for images"),
        ({"kind": "noise", "groups": 11}, "a client for each"),
        ({"kind": "permuted-labels", "groups": 3}, "a class for each of 3 groups"),
    ],
)
def test_a_shift_that_does_not_suit_the_data_is_refused(ready, people, partition, message):
    with pytest.raises(InputError, match=message):
        ready(people, target="ill", partition=partition)
