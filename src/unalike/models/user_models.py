"""The user's own modules: given from Python, or named as `nets.py:build`."""

import copy
import hashlib
import importlib.util
import inspect
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from unalike.core.errors import InputError, quoted, said, suggestion


def from_file(name: str) -> Any:
    """The object that `path.py:attribute` names. The file runs once for each version of it."""
    file, _, attribute = name.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise InputError(f"The file {quoted(path, 300)} does not exist. Mend its path.")
    source = path.read_bytes()
    key = "unalike_model_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if key not in sys.modules:
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        # As when the file is run as a script, it can import its neighbours.
        sys.path.insert(0, str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[key]
            raise InputError(f"{path} does not load: {said(error)}. Mend the file.") from error
        finally:
            sys.path.remove(str(path.parent))
    public = {name: value for name, value in vars(sys.modules[key]).items() if callable(value)}
    if attribute not in public:
        raise InputError(f"{path} defines no {quoted(attribute)}. {suggestion(attribute, public)}")
    return public[attribute]


def instantiate(name: str, own: Any, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """A copy of a module, or what a function or class builds.

    A builder is given those of `shape`, `inputs` (values in a row) and `outputs` that it names.
    """
    if isinstance(own, nn.Module):
        return _adapt(name, _copy(name, own))
    offered = {"shape": shape, "inputs": math.prod(shape), "outputs": outputs}
    signature = inspect.signature(own)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"The model {quoted(name)} cannot be built: {error}. "
            "Name its arguments `shape`, `inputs` or `outputs`, or give them defaults."
        ) from error
    made: list[nn.Parameter] = []
    try:
        with register_module_parameter_registration_hook(lambda _, __, new: made.append(new)):
            module = own(**arguments)
    except Exception as error:
        raise InputError(f"Building {quoted(name)} raised {said(error)}. Mend it.") from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"Building {quoted(name)} gave a {type(module).__name__}. Make it return an nn.Module."
        )
    # A builder may use a module from outside, such as a pretrained backbone. That one is not ours.
    fresh = set(map(id, made))
    ours = fresh.issuperset(map(id, module.parameters()))
    return _adapt(name, module if ours else _copy(name, module))


def _adapt(name: str, module: nn.Module) -> nn.Module:
    """`module`, without those ways of running that do not suit the engine. Its results stay."""
    module = module.module if isinstance(module, nn.DataParallel) else module
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"The model {quoted(name)} is TorchScript, whose weights cannot be swapped for each "
            "client's. Give the module without torch.jit."
        )
    for layer in module.modules():
        if isinstance(layer, nn.DataParallel):
            # With no devices it only calls its module. Workers are what share the GPUs.
            layer.device_ids = []
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
        for key, buffer in layer.named_buffers(recurse=False):
            if buffer.layout != torch.strided:
                layer.register_buffer(key, buffer, persistent=False)
    for key, parameter in module.named_parameters():
        if parameter.layout != torch.strided:
            raise InputError(
                f"The model {quoted(name)} has the sparse parameter {quoted(key)}. Make it dense, "
                "or a buffer if it is constant."
            )
    return module


def _copy(name: str, module: nn.Module) -> nn.Module:
    # A tensor that a hook derives from parameters, as `weight_norm` does, refuses to be copied.
    attributes = [value for inner in module.modules() for value in vars(inner).values()]
    derived = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    try:
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in derived})
    except Exception as error:
        raise InputError(
            f"The model {quoted(name)} cannot be copied: {said(error)}. "
            "Give a function that builds all of it afresh."
        ) from error
