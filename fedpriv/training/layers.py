"""Refusing torch layers that cannot be noised, or cannot be copied for every user."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from fedpriv.errors import InputError


def name_layer(name: str, layer: nn.Module) -> str:
    """Return a layer's name and type, to begin a message with."""
    return f"Layer '{name or 'the model itself'}' ({type(layer).__name__})"


def check_layers(model: nn.Module) -> None:
    """Refuse the first layer that cannot be copied or trained, by name and with a remedy."""
    for name, layer in _layers_to_check("", model):
        if problem := _problem(layer):
            raise InputError(f"{name_layer(name, layer)} {problem}")


def check_statistics(model: nn.Module) -> None:
    """Refuse running statistics in a model that is in training mode, unless they are frozen."""
    for name, layer in model.named_modules():
        tracks = getattr(layer, "track_running_stats", False)
        # Once built with them, BatchNorm evaluates on its buffers whatever the attribute says.
        is_stale = isinstance(layer, _BatchNorm) and layer.running_mean is not None
        if layer.training and (tracks or is_stale):
            problem = (
                "keeps running statistics of users' data, which no noise protects"
                if tracks
                else "would be evaluated on running statistics that nothing updates"
            )
            raise InputError(
                f"{name_layer(name, layer)} {problem}. Replace it with GroupNorm or LayerNorm. Or, "
                "to normalise each batch by itself, pass track_running_stats=False to its "
                "constructor; setting that on a built layer is not enough."
            )


def _layers_to_check(name: str, layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers by name, except for fake quantisers whose ranges are fixed."""
    if getattr(layer, "observer_enabled", True):
        yield name, layer
        for part, child in layer.named_children():
            yield from _layers_to_check(f"{name}.{part}".lstrip("."), child)


def _problem(layer: nn.Module) -> str | None:
    """Return what is wrong with a layer, as the rest of a sentence about it."""
    own = list(layer.parameters(recurse=False))
    if any(map(nn.parameter.is_lazy, [*own, *layer.buffers(recurse=False)])):
        return (
            "has no shape yet. Give it its sizes, or run one public batch through the model "
            "before returning it."
        )
    if any(p.requires_grad and p.layout != torch.strided for p in own):
        return "has a sparse parameter, but noise reaches every coordinate. Make it dense."
    if any(b.layout not in (torch.strided, torch.sparse_coo) for b in layer.buffers(recurse=False)):
        return "has a compressed sparse buffer, which torch cannot copy. Use its to_sparse_coo()."
    if _has_spectral_norm(layer):
        return (
            "uses spectral_norm, whose running estimate of the norm cannot pass from one user to "
            "the next. Register a parametrization without state instead, one that returns "
            "weight / torch.linalg.matrix_norm(weight.flatten(1), 2)."
        )
    orthogonal_map = getattr(layer, "orthogonal_map", None)
    if getattr(orthogonal_map, "name", None) == "householder":
        return (
            "keeps signs among its weights, which noise would turn into zeros. Pass "
            "orthogonal_map='cayley' to torch's orthogonal parametrization."
        )
    if hasattr(layer, "calculate_qparams"):
        return (
            "observes the range of users' data, which no noise protects. Train in floating point "
            "and quantise the result, or calibrate on public data and disable the observers."
        )
    for attribute, value in vars(layer).items():
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            return (
                f"cannot be copied for every user, since its '{attribute}' is computed from "
                "parameters. Compute it in forward or in a parametrization, such as "
                "torch.nn.utils.parametrizations.weight_norm."
            )
    return None


def _has_spectral_norm(layer: nn.Module) -> bool:
    """Say whether a trainable weight has spectral norm, as a hook or as a parametrization."""
    if any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values()):
        return any(p.requires_grad for p in layer.parameters(recurse=False))
    return any(
        isinstance(step, _SpectralNorm) and any(p.requires_grad for p in steps.parameters())
        for steps in getattr(layer, "parametrizations", {}).values()
        for step in steps
    )
