"""Tensors that are like a given one, but have other values, another layout or another size.

New values stay inside what the given ones suggest, so that eager accepts most of them. A mask keeps its values, and so
do a float tensor's zeros and its huge or infinite elements, which are most often padding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from . import internals, limits

_NEW_SHARE = 0.25  # of a value; the rest is another element's, so the spread stays


def is_varied(tensor: torch.Tensor) -> bool:
    """Whether a tensor is simple enough to be made anew."""
    if type(tensor) is not torch.Tensor or not internals.is_plain(tensor) or internals.hooks(tensor):
        return False
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return not (is_dual or tensor.is_conj() or tensor.is_neg() or (tensor.is_floating_point() and tensor.itemsize == 1))


def _is_mask(values: torch.Tensor) -> bool:
    """Whether a tensor holds zeros and one other value, such as 1 or minus infinity."""
    others = values[values != 0]
    return values.numel() > 2 and 0 < others.numel() < values.numel() and bool((others == others[0]).all())


def has_free_floats(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and not _is_mask(tensor.detach().cpu())


def _is_free(values: torch.Tensor) -> torch.Tensor:
    """Mark the floats that may get other values."""
    sizes = values.abs()
    is_free = sizes.isfinite() & (sizes > 0)
    if not is_free.any():
        return sizes == 0
    return is_free & (sizes <= limits.HUGE_ELEMENT * sizes[is_free].median())


def _fresh_floats(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    result, is_free = values.double().clone(), _is_free(values.double())
    old = result[is_free]
    if count := old.numel():
        low, high = float(old.min()), float(old.max())
        shares = (torch.randperm(count, generator=generator, device="cpu").double() + 0.5) / count
        if low == high:  # such as ones or zeros
            result[is_free] = low * (1 - shares / 2) if low else shares / 2
        else:
            shuffled = old[torch.randperm(count, generator=generator, device="cpu")]
            result[is_free] = shuffled.lerp(low + (high - low) * shares, _NEW_SHARE)
    return result.to(values.dtype)


def _shuffled(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Shuffle integers, so that each index stays valid. Sorted ones may be offsets or positions, and stay."""
    wide = values.long()
    if not values.dim() or _is_mask(wide) or bool((wide.diff() >= 0).all()):
        return values
    shuffled = values.flatten()[torch.randperm(values.numel(), generator=generator, device="cpu")].view(values.shape)
    return values.flip(-1) if torch.equal(shuffled, values) else shuffled


def fresh(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return other values of the same shape, on the CPU."""
    values = tensor.detach().cpu()
    if values.is_complex():
        return torch.view_as_complex(_fresh_floats(torch.view_as_real(values), generator).contiguous())
    if has_free_floats(values):
        return _fresh_floats(values, generator)
    # On an accelerator, an index that is out of range for its new place would end the process.
    is_index = not values.is_floating_point() and values.dtype != torch.bool and tensor.is_cpu
    return _shuffled(values, generator) if is_index else values


def with_special(tensor: torch.Tensor, specials: Sequence[float], generator: torch.Generator) -> torch.Tensor:
    """Put each special value in one place, as equal values would tie. No negative one goes among positive numbers."""
    values = tensor.detach().cpu().flatten().clone()
    kind = torch.finfo(values.dtype)
    usable = [special for special in specials if not special < 0 or bool((values < 0).any())]
    places = torch.randperm(values.numel(), generator=generator, device="cpu")
    for place, special in zip(places, usable, strict=False):
        if special and math.isfinite(special):  # float16 has a narrow range, and the square has to fit
            special = math.copysign(min(max(abs(special), 2 * kind.tiny), kind.max**0.5 / 2), special)
        values[place] = special
    return values.view(tensor.shape)


def resized(tensor: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """Cut or repeat a tensor to some sizes, which are given by dimension."""
    values = tensor.detach().cpu()
    for dim, size in sizes.items():
        values = values.index_select(dim, torch.arange(size, device="cpu") % values.shape[dim])
    return values


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Return the strides of a tensor with no gaps. ``order`` lists its dimensions from the outermost in memory."""
    return list(torch.empty_permuted(shape, list(order), device="meta").stride())


def order_of(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: tensor.stride()[dim] or math.inf, reverse=True)


def placed(values: torch.Tensor, like: torch.Tensor, strides: Sequence[int], offset: int = 0) -> torch.Tensor:
    """Put values into new memory, as a tensor with the device, the marks and the place in autograd of another."""
    span = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True) if size) + 1
    memory = torch.zeros(offset + span, dtype=like.dtype, device="cpu")
    first = tuple(slice(None) if stride else slice(1) for stride in strides)  # of an expanded dimension
    memory.as_strided(values.shape, strides, offset)[first].copy_(values[first])
    tensor = memory.to(like.device).as_strided(values.shape, strides, offset).detach()
    if values.shape == like.shape:
        vars(tensor).update(vars(like))  # mark_dynamic and its kin
    if like.is_leaf or 0 in strides:
        return tensor.requires_grad_(like.requires_grad)
    with torch.enable_grad():
        return tensor.copy_(tensor.clone().requires_grad_())


def halve_in_part(tensor: torch.Tensor) -> None:
    """Write to a tensor as an optimizer would. Halving is exact, so a run in float64 gets the same values."""
    if 0 not in tensor.stride() and not tensor.is_inference():
        is_halved = torch.arange(tensor.numel(), device="cpu").view(tensor.shape) % 3 == 0
        tensor.detach().mul_(torch.where(is_halved, 0.5, 1.0).to(tensor.device, tensor.dtype))
