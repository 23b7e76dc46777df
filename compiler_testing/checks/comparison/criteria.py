"""What a comparison holds the other side to: the tolerances, the errors that are meant, and what is not promised."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, Literal

import torch

from .closeness import check_tolerances
from .walk import is_in_model

Raises = type[BaseException] | tuple[type[BaseException], ...]
Kind = Literal["not compiled", "exception", "values", "writes", "gradients", "aliasing", "strides"]

IGNORABLE_KINDS = ("aliasing", "fallbacks", "gradients", "writes")


@dataclasses.dataclass(frozen=True)
class Tolerances:
    rtol: float | None = None
    atol: float | None = None
    grad_rtol: float | None = None
    grad_atol: float | None = None
    #: In decibels. It stands for whichever of the others are not given.
    min_snr: float | None = None

    def __post_init__(self) -> None:
        check_tolerances(**vars(self))
        if self.min_snr is not None and (self.rtol, self.atol) != (None, None):
            raise ValueError("min_snr takes the place of rtol and atol. Give one or the others.")

    def of(self, kind: Kind) -> tuple[float | None, float | None]:
        if kind != "gradients":
            return self.rtol, self.atol
        rtol = self.rtol if self.grad_rtol is None else self.grad_rtol
        return rtol, self.atol if self.grad_atol is None else self.grad_atol


class Ignored:
    """The ``ignore`` keyword: kinds of difference, and paths. A path stands for all that is inside it too."""

    def __init__(self, given: str | Iterable[str] = ()) -> None:
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        for item in items:
            if not isinstance(item, str):
                raise TypeError(f"ignore must list strings, such as ['*._cache']; got {item!r}.")
            if item not in IGNORABLE_KINDS and not re.search(r"[*.\[:]", item):
                raise ValueError(
                    f"ignore takes {', '.join(map(repr, IGNORABLE_KINDS))}, or a path as failures print it, "
                    f"with * for any text; got {item!r}. For an attribute of that name, write '*.{item}'."
                )
        self._kinds = set(items) & set(IGNORABLE_KINDS)
        paths = [item.partition(" (after the ")[0] for item in items if item not in self._kinds]
        patterns = [".*".join(map(re.escape, path.split("*"))) for path in paths]
        self._paths = [re.compile(rf"{pattern}(?:\Z|[.\[:]| \(after )", re.DOTALL) for pattern in patterns]

    @property
    def has_paths(self) -> bool:
        return bool(self._paths)

    def covers(self, kind: str, label: str = "") -> bool:
        return kind in self._kinds or (bool(label) and any(path.match(label) for path in self._paths))


@dataclasses.dataclass(frozen=True)
class Criteria:
    tolerances: Tolerances = dataclasses.field(default_factory=Tolerances)
    ignored: Ignored = dataclasses.field(default_factory=Ignored)
    #: The types of the errors that are meant to happen.
    raises: tuple[type[BaseException], ...] = ()
    #: An export keeps no promise about views, ``requires_grad``, or the model's state outside its tensors.
    is_export: bool = False
    #: Where eager runs, if not where the tensors are.
    reference_device: torch.device | None = None
    #: A lower precision in which the other side may work.
    computes_in: torch.dtype | None = None
    exact_stride: bool = False

    def __post_init__(self) -> None:
        if self.computes_in not in (None, torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(
                f"computes_in must be torch.bfloat16, torch.float16, torch.float32 or None; got {self.computes_in!r}."
            )

    def promises_output(self, path: str) -> bool:
        return not self.ignored.covers("values", path)

    def is_in_loss(self, stored: str) -> bool:
        """Whether the backward pass also starts from the tensor that a call has stored at a path."""
        return not (self.ignored.covers("writes", stored) or (self.is_export and is_in_model(stored)))


def exception_types(raises: Any) -> tuple[type[BaseException], ...]:
    """Check the ``raises`` keyword."""
    if raises is None:
        return ()
    kinds = raises if isinstance(raises, tuple) else (raises,)
    if not (kinds and all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds)):
        raise TypeError(f"raises must be an exception type, such as ValueError, or a tuple of them; got {raises!r}.")
    return kinds


def usable_device(device: Any) -> torch.device | None:
    """Check the ``reference_device`` keyword."""
    if device is None:
        return None
    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:
        raise ValueError(
            f"reference_device must be a device that can compute, such as 'cpu'; {device!r} gave {error!r}."
        ) from None
    return torch.device(device)
