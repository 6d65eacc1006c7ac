import hashlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from unalike.core.errors import InputError
from unalike.core.forms.form import DataForm
from unalike.core.task import Task
from unalike.models.architectures.catalogue import MODELS, build, canonical, find_family
from unalike.models.architectures.dense import ModelRequest
from unalike.models.architectures.images import VIT_HEADS, VIT_WIDTH, EncoderBlock

Shape = tuple[int, ...]
MNIST, CIFAR, IMAGENET = (1, 28, 28), (3, 32, 32), (3, 224, 224)
IMAGE_MODELS = [name for name in MODELS if name not in ("linear", "mlp", "mlp-bn")]
# The others are these with other widths or depths, which the tests of sizes and layouts hold.
DISTINCT = [
    name for name in MODELS if name not in ("cnn-1", "cnn-2", "cnn-3", "cnn-4", "resnet-34")
]


def outline(name: str, shape: Shape, outputs: int = 10) -> nn.Module:
    with torch.device("meta"):
        return build(name, shape, outputs)


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "count"),
    [
        ("cnn", MNIST, 10, 582_026),
        ("lenet", MNIST, 10, 44_426),
        ("lenet", CIFAR, 10, 62_006),
        ("resnet-18", CIFAR, 10, 11_173_962),
        ("resnet-18", (3, 64, 64), 10, 11_173_962),
        ("resnet-34", CIFAR, 10, 21_282_122),
        ("resnet-18", IMAGENET, 1000, 11_689_512),
        ("resnet-34", IMAGENET, 1000, 21_797_672),
        ("mobilenet-v2", IMAGENET, 1000, 3_504_872),
        # The published counts include 2,752 biases that the normalisation cancels.
        ("vgg-11", CIFAR, 10, 9_231_114 - 2_752),
        ("vgg-11", IMAGENET, 1000, 132_868_840 - 2_752),
    ],
)
def test_sizes_are_as_published(name: str, shape: Shape, outputs: int, count: int) -> None:
    assert size(outline(name, shape, outputs)) == count


@pytest.mark.parametrize(
    ("number", "c", "h"), [(1, 32, 2000), (2, 16, 2000), (3, 32, 1000), (4, 32, 800), (5, 32, 500)]
)
@pytest.mark.parametrize(("shape", "pixels"), [(CIFAR, 25), ((3, 16, 20), 2), ((3, 15, 20), 15)])
def test_numbered_cnns_match_a_closed_form(
    number: int, c: int, h: int, shape: Shape, pixels: int
) -> None:
    count = (3 * 25 + 1) * 16 + (16 * 25 + 1) * c + (c * pixels + 1) * h + (h + 1) * 500 + 501 * 10
    assert size(outline(f"cnn-{number}", shape)) == count


def test_hidden_shapes_the_mlp_alone() -> None:
    assert size(build("mlp", (7,), 3)) == 8 * 64 + 65 * 32 + 33 * 3
    assert size(build("mlp", (7,), 3, [5])) == 8 * 5 + 6 * 3
    assert size(build("mlp", (7,), 3, [])) == size(build("linear", (7,), 3, [5])) == 8 * 3
    assert size(build("lenet", MNIST, 10, [5])) == 44_426


# On one row, the trainer has mlp-bn's norm layers use their running statistics.
@pytest.mark.parametrize("name", [name for name in DISTINCT if name != "mlp-bn"])
@pytest.mark.parametrize("shape", [(1, 4, 4), (2, 9, 30), (5, 65, 8)])
def test_one_row_of_any_shape_gives_scores_while_training(name: str, shape: Shape) -> None:
    model = outline(name, shape, 3)
    # Unless the model is huge, zeros run faster than the meta device does.
    if size(model) < 25_000_000:
        model.to_empty(device="cpu")
        for tensor in model.state_dict().values():
            tensor.zero_()
    rows = torch.zeros(1, *shape, device=model.get_parameter("head.bias").device)
    assert [part for part, _ in model.named_children()] == ["body", "head"]
    assert isinstance(model.get_submodule("head"), nn.Linear)
    assert model(rows).shape == (1, 3)


@pytest.mark.parametrize(
    ("name", "small", "large"),
    [("resnet-18", 4, 7), ("mobilenet-v2", 4, 7), ("vgg-11", 1, 7)],
)
def test_deep_nets_downsample_as_published(name: str, small: int, large: int) -> None:
    sides: list[int] = []
    for shape in (CIFAR, IMAGENET):
        model = outline(name, shape).eval()
        pool = model.get_submodule("body.pool")
        pool.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
        assert model(torch.empty(2, *shape, device="meta")).shape == (2, 10)
    assert sides == [small, large]


@pytest.mark.parametrize("name", DISTINCT)
def test_every_parameter_gets_a_gradient_from_channels_last_images(name: str) -> None:
    torch.manual_seed(0)
    model = build(name, (3, 8, 8), 4)
    images = torch.randn(4, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    functional.cross_entropy(model(images), torch.arange(4)).backward()
    for key, parameter in model.named_parameters():
        assert parameter.grad is not None, key
        assert parameter.grad.isfinite().all() and parameter.grad.any(), key


def test_the_encoder_block_agrees_with_torchs() -> None:
    torch.manual_seed(0)
    ours = EncoderBlock()
    theirs = nn.TransformerEncoderLayer(
        VIT_WIDTH, VIT_HEADS, 4 * VIT_WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
    )
    prefixes = {
        "qkv.": "self_attn.in_proj_",
        "project.": "self_attn.out_proj.",
        "attention_norm.": "norm1.",
        "mlp_norm.": "norm2.",
        "fc1.": "linear1.",
        "fc2.": "linear2.",
    }
    theirs.load_state_dict(
        {
            their + kind: ours.get_parameter(our + kind)
            for our, their in prefixes.items()
            for kind in ("weight", "bias")
        }
    )
    tokens = torch.randn(2, 5, VIT_WIDTH)
    torch.testing.assert_close(ours(tokens), theirs(tokens))


def test_the_vit_sees_pixels_beyond_the_last_whole_patch() -> None:
    images = torch.randn(1, 1, 9, 11, requires_grad=True)
    build("vit", (1, 9, 11), 1)(images).backward()
    assert images.grad is not None and images.grad.all()


def layout(name: str) -> str:
    """A digest of the names and shapes that a model stores, on a small image and a large."""
    states = [outline(name, shape).state_dict() for shape in (CIFAR, IMAGENET)]
    entries = [sorted((key, *tensor.shape) for key, tensor in state.items()) for state in states]
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:12]


# Saved models must load for ever: add to these, and never change one.
LAYOUTS = {
    "linear": "725cedab114f",
    "mlp": "a35bb124fd92",
    "cnn": "6ec30137f9b1",
    "mlp-bn": "c05f1f7ea815",
    "cnn-bn": "a8bf99d05ad2",
    "lenet": "bfc4e60dd81c",
    "cnn-1": "8db52eccc792",
    "cnn-2": "b260084915c1",
    "cnn-3": "a08bbbd07c78",
    "cnn-4": "c2f4ede60968",
    "cnn-5": "c9bd20255332",
    "resnet-18": "d37a02a6c479",
    "resnet-34": "bc90ed656968",
    "vgg-11": "fa51ed314fe5",
    "mobilenet-v2": "ef4d160308ae",
    "vit": "697f44f1884e",
}


@pytest.mark.parametrize("name", MODELS)
def test_stored_names_and_shapes_never_change(name: str) -> None:
    assert layout(name) == LAYOUTS[name]


def test_case_dashes_and_underscores_do_not_matter() -> None:
    assert [canonical(name) for name in MODELS] == list(MODELS)
    assert canonical("resnet18") == canonical("ResNet-18") == "resnet-18"
    assert canonical("MobileNetV2") == canonical("mobilenet_v2") == "mobilenet-v2"
    assert canonical("resnet") is None
    assert size(outline("LeNet", MNIST)) == 44_426


def test_an_unknown_name_is_refused_with_the_nearest() -> None:
    with pytest.raises(InputError, match=r'"resnet-19".*Did you mean "resnet-18"'):
        build("resnet-19", CIFAR, 10)


@pytest.mark.parametrize("name", IMAGE_MODELS)
@pytest.mark.parametrize("shape", [(12,), (28, 28), (1, 3, 28), (32, 32, 3)])
def test_image_models_refuse_tables_and_tiny_images(name: str, shape: Shape) -> None:
    with pytest.raises(InputError) as refusal:
        build(name, shape, 10)
    for words in (f'"{name}"', str(shape), '"linear" or "mlp"'):
        assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "form", "shape", "hidden", "words"),
    [
        ("gcn", None, (9,), None, "Set data.graph"),
        ("hf:rank-4", "graph", (9,), None, "Set data.text"),
        ("mf", "ratings", (5,), None, "the method gives it other inputs"),
        ("sage", "graph", (9,), [], "a layer for each width"),
        ("gru:2", None, (3, 3), None, "no options in its name"),
    ],
)
def test_a_model_for_one_form_refuses_other_rows_and_options(name, form, shape, hidden, words):
    task = Task((9,), 3, form=form and DataForm(kind=form, facts={}))
    with pytest.raises(InputError, match=f'"{name}".*{words}'):
        find_family(name).build(ModelRequest(name, task, shape, 3, hidden))
