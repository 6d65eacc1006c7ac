"""`hf`: a pretrained encoder with LoRA adapters, its tokens' mean, and a head.

The encoder is loaded once a process, and its copies differ only in their adapters. Its weights
become buffers that no `state_dict` has. So they are in no layout, message or stored model, and yet
move with the module to its device.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.pretrained import Pretrained, find_pretrained
from unalike.models.architectures.dense import ModelRequest, numbered_layers

_OPTION = re.compile(r"(rank|layers)-([1-9][0-9]{0,3})")
_DEFAULTS = {"rank": 8, "layers": 3}
# One more pass costs about as much as this many tokens of padding.
_PADDING_A_PASS = 48
_TOKENS_A_PASS = 4096


def _add_adapters(files: Pretrained, tokens: int, rank: int, layers: int) -> tuple[nn.Module, int]:
    """The encoder with adapters on each linear map of its top `layers`, and its output's width."""
    from peft import LoraConfig, inject_adapter_in_model

    base, name = _load_encoder(files), quoted(files.name, 300)
    if tokens > (most := getattr(base.config, "max_position_embeddings", tokens)):
        raise InputError(f"The encoder {name} takes {most} tokens at most. Lower data.text.tokens.")
    targets = _find_top_layers(base, layers)
    if not targets:
        raise InputError(f"The encoder {name} has no stack of linear layers. Give one like BERT.")
    if rank > (most := min(min(layer.weight.shape) for layer in targets.values())):
        raise InputError(f"The encoder {name} has no use for a rank above {most}. Lower it.")
    frozen = {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())}
    encoder = copy.deepcopy(base, dict(frozen))
    # With alpha equal to the rank, an adapter is the plain product of its factors at any rank.
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets))
    inject_adapter_in_model(config, encoder)
    for path, factor in encoder.named_parameters():
        if "lora_A" in path:
            nn.init.orthogonal_(factor)  # As `fedlora` leaves it after every round.
    for layer in encoder.modules():
        weights = [own for own in layer.named_parameters(recurse=False) if id(own[1]) in frozen]
        for leaf, tensor in [*weights, *layer.named_buffers(recurse=False, remove_duplicate=False)]:
            delattr(layer, leaf)
            layer.register_buffer(leaf, tensor.detach(), persistent=False)
    return encoder.eval(), base.config.hidden_size


def _find_top_layers(base: Any, layers: int) -> dict[str, nn.Linear]:
    stacks = [(p, m) for p, m in base.named_modules() if isinstance(m, nn.ModuleList) and len(m)]
    if not stacks:
        return {}
    path, stack = max(stacks, key=lambda own: sum(map(torch.numel, own[1].parameters())))
    return {
        name: layer
        for number in range(len(stack))[-layers:]
        for name, layer in stack[number].named_modules(prefix=f"{path}.{number}")
        if isinstance(layer, nn.Linear)
    }


@lru_cache(maxsize=2)
def _load_encoder(files: Pretrained) -> Any:
    from transformers import AutoModel

    # Whether it is loaded already must not change what the adapters draw.
    with files.loading(), torch.random.fork_rng([]):
        # The attention is named, or config.json could name a kernel to fetch and run.
        base, found = AutoModel.from_pretrained(
            files.folder,
            local_files_only=True,
            trust_remote_code=False,
            use_safetensors=True,
            attn_implementation="eager",
            output_loading_info=True,
        )
    name = quoted(files.name, 300)
    if base.config.is_encoder_decoder:
        raise InputError(f"The encoder {name} has a decoder too. Give one like BERT.")
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler")):
        raise InputError(f"The encoder {name} has no weights for {listed(missing, 3)}. Mend it.")
    base.config.use_cache = False
    # A copy of each, since the file may be mapped into memory, and change.
    for weight in base.parameters():
        weight.data = weight.detach().to(torch.float32, copy=True)
    return base.requires_grad_(False).eval()


def build(request: ModelRequest) -> nn.Module:
    name, task, shape, outputs, hidden = request
    options = [_OPTION.fullmatch(part) for part in name.split(":")[1:]]
    given = {option[1]: int(option[2]) for option in options if option}
    if len(given) < len(options):
        raise InputError(
            f'There is no model {quoted(name)}. Write "hf", "hf:rank-4" or "hf:rank-4:layers-2", '
            "and name the encoder in data.text.encoder."
        )
    assert task.form is not None
    files = find_pretrained(str(task.form.facts["encoder"]))
    if files.digest != task.form.facts["digest"]:
        raise InputError(
            f"The encoder {quoted(files.name, 300)} is not the run's: its weights, settings or "
            "tokenizer differ. Give the very files that the run began with."
        )
    encoder, width = _add_adapters(files, shape[0], **_DEFAULTS | given)
    return Classifier(encoder, [width, *(hidden or ())], outputs)


class Classifier(nn.Module):
    """A row has its tokens' numbers, and then -1 to its end."""

    def __init__(self, encoder: nn.Module, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.hidden = numbered_layers(widths)
        self.head = nn.Linear(widths[-1], outputs)

    def train(self, mode: bool = True) -> Self:
        """The frozen encoder gets no dropout."""
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        lengths = (x >= 0).sum(1).clamp(min=1).tolist()
        groups = list(_group_by_length(lengths))
        means = [self._mean(x[rows, : max(lengths[row] for row in rows)]) for rows in groups]
        places = torch.tensor([row for rows in groups for row in rows]).argsort()
        return self.head(self.hidden(torch.cat(means)[places]))

    def _mean(self, x: Tensor) -> Tensor:
        mask = x >= 0
        mask[:, 0] = True
        states = self.encoder(input_ids=x.clamp(min=0).long(), attention_mask=mask.long())[0]
        return (states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)


def _group_by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Rows of like length, so that little is spent on padding.

    Each group keeps the batch's order: record-level privacy matches rows across layers by place.
    """
    group: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        padding += len(group) * (lengths[row] - lengths[group[-1]]) if group else 0
        if group and (padding > _PADDING_A_PASS or len(group) * lengths[row] > _TOKENS_A_PASS):
            yield sorted(group)
            group, padding = [], 0
        group.append(row)
    yield sorted(group)
