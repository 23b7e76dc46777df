"""Choosing a few samples of an operator, which together cover each kind of input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..comparison import inputs, internals, walk
from ..comparison.copying import Call, Further
from ..comparison.further import LAYOUTS, SIZES, TILE, CallMaker, Sizes
from . import altering
from .altering import for_inference, tensors_of
from .database import DatabaseOperator
from .tested import OperatorSample, TestedOperator, detached, moved
from .traits import EMPTY, Traits, special_values, traits_of

#: A sample, and those that take its place in turn if it shows nothing.
Choice = list[OperatorSample]

_MAX_ELEMENTS, _MAX_RESULT, _MAX_TRIES, _MAX_BASES = 2**17, 2**20, 3, 4
_PAST_A_TILE = TILE + 3


class _Candidate(NamedTuple):
    sample: OperatorSample
    traits: Traits


class _Answer(NamedTuple):
    #: Held, so that its id stays its own.
    sample: OperatorSample
    #: Why torch has no one answer.
    obstacle: str | None
    elements: int = 0


def _candidate(sample: OperatorSample, *more: Hashable) -> _Candidate:
    return _Candidate(sample, traits_of(sample.call).union(more))


def _maker(call: Call) -> CallMaker:
    return CallMaker(None, [call], follows_model=False, is_dynamic=False, max_elements=_MAX_ELEMENTS)


def _fitness(rank: int, call: Call) -> tuple[Any, ...]:
    """Rate a sample as one to make others from. It should have tensors of a rank, with several rows and columns."""
    tensors = list(tensors_of(call).values())
    full = [tensor for tensor in tensors if tensor.numel() > 1 and inputs.is_varied(tensor)]
    is_plain = all(tensor.numel() and not special_values(tensor) for tensor in tensors)
    matrices = [tensor for tensor in full if tensor.squeeze().dim() > 1 and tensor.is_contiguous()]
    gap = abs(tensors[0].dim() - rank) if tensors else 0
    return is_plain, min(len(matrices), 2), len(full) > 0, -gap, -abs(math.log2(1 + sum(map(torch.numel, full))) - 6)


class SampleChooser:
    """Has all samples of one test. The choice depends on the operator alone, and not on what a backend makes of it."""

    def __init__(self, operator: TestedOperator, dtype: torch.dtype, requires_grad: bool) -> None:
        self._operator, self._dtype = operator, dtype
        self._given = list(map(OperatorSample, operator.samples(dtype, requires_grad)))
        self._covered: set[Hashable] = set()
        self._answers: dict[int, _Answer] = {}
        #: By its name, each sample that could be chosen.
        self.named: dict[str, OperatorSample] = {}
        self._names: dict[int, str] = {}
        self._add_names(self._given)
        if isinstance(operator, DatabaseOperator):
            self.covering = self._cover_all_kinds(operator)
        else:
            self.covering = [[sample] for sample in self._given if self._has_answer(sample)]

    def _add_names(self, samples: Iterable[OperatorSample]) -> None:
        for sample in samples:
            name = own = self._operator.name_of(sample)
            count = 1
            while own in self.named:
                count += 1
                own = f"{name} #{count}"
            self.named[own], self._names[id(sample)] = sample, own

    def name_of(self, sample: OperatorSample) -> str:
        return self._names[id(sample)]

    def others(self) -> list[Choice]:
        """Return the operator's own samples that the covering ones leave out."""
        chosen = {id(choice[0]) for choice in self.covering}
        return [[sample] for sample in self._given if id(sample) not in chosen and self._has_answer(sample)]

    def why_none(self) -> list[str]:
        return [answer.obstacle for answer in self._answers.values() if answer.obstacle]

    def _run_eagerly(self, sample: OperatorSample) -> _Answer:
        before = torch.get_rng_state()
        try:
            results = walk.tensors({"result": self._operator.run_eagerly(sample)})
        except Exception as error:
            return _Answer(sample, f"eager raises {type(error).__name__}")
        if not torch.equal(before, torch.get_rng_state()):
            return _Answer(sample, "it draws random numbers")
        if any(result.is_nested and result.layout == torch.strided for result in results):
            return _Answer(sample, "torch.compile takes only jagged nested tensors")
        return _Answer(sample, None, sum(map(torch.numel, results)))

    def _answer(self, sample: OperatorSample) -> _Answer:
        if id(sample) not in self._answers:
            self._answers[id(sample)] = self._run_eagerly(sample)
        return self._answers[id(sample)]

    def _has_answer(self, sample: OperatorSample) -> bool:
        return self._answer(sample).obstacle is None

    def _cover(self, candidates: Iterable[_Candidate]) -> Iterator[Choice]:
        """Take the sample with the most new traits, for as long as there are any."""
        left = sorted(candidates, key=lambda candidate: self.name_of(candidate.sample))
        while left := [candidate for candidate in left if candidate.traits - self._covered]:
            best = max(left, key=self._gain)
            left = [candidate for candidate in left if candidate is not best]
            if self._has_answer(best.sample):
                new = best.traits - self._covered
                self._covered |= new
                alike = [other for other in left if other.traits & new and EMPTY not in new]
                alike.sort(key=lambda other: -len(other.traits & new))
                yield [best.sample, *filter(self._has_answer, [other.sample for other in alike[: _MAX_TRIES - 1]])]

    def _gain(self, candidate: _Candidate) -> tuple[int, bool]:
        """Of empty inputs, one with a result that is not empty shows the most, as a sum of nothing does."""
        fills_from_nothing = EMPTY in candidate.traits and self._answer(candidate.sample).elements > 0
        return len(candidate.traits - self._covered), fills_from_nothing

    def _cover_all_kinds(self, operator: DatabaseOperator) -> list[Choice]:
        choices = list(self._cover(map(_candidate, self._given)))
        if not choices:
            return []
        harder = operator.reference_inputs(self._dtype)
        harder = [call for call in harder if sum(map(torch.numel, tensors_of(call).values())) <= _MAX_ELEMENTS]
        candidates = [_candidate(for_inference(call)) for call in harder]
        dims = operator.dim_arguments()
        turned = [OperatorSample(altering.from_the_end(sample.call, dims)) for sample in self._given]
        candidates += [_candidate(sample) for sample in turned if "-" in operator.name_of(sample)]
        matrix = self._base(rank=2)
        candidates += self._made_from(matrix, self._base(rank=4), operator.takes_any_number)
        if operator.takes_any_number:
            candidates += [_candidate(sample, sample.how) for sample in altering.with_hard_numbers(detached(matrix))]
        candidates = [candidate for candidate in candidates if candidate.traits - self._covered]
        self._add_names(candidate.sample for candidate in candidates)
        choices += self._cover(candidates)
        # A compile cache has to tell the same graph with other constants apart.
        with_floats = [first for first, *_ in choices if altering.has_floats(first.call)]
        twins = [sample._replace(call=altering.with_other_floats(sample.call)) for sample in with_floats[:1]]
        self._add_names(twins)
        return choices + [[twin] for twin in twins if self._has_answer(twin)]

    def _base(self, rank: int) -> Call:
        by_name = sorted(self._given, key=self.name_of)
        best_first = sorted(by_name, key=lambda sample: _fitness(rank, sample.call), reverse=True)
        usable = list(itertools.islice(filter(self._has_answer, best_first), _MAX_BASES))
        # One NaN would be all that is left of a result with one element.
        return max(usable, key=lambda sample: self._answer(sample).elements > 1).call

    def _made_from(self, matrix: Call, image: Call, takes_any_number: bool) -> Iterator[_Candidate]:
        """Yield the kinds of call that ``vary`` makes, and those that only an operator has.

        Each is a compile, so some have two kinds at once.
        """
        for base in (matrix, image) if image is not matrix else (matrix,):
            layouts = [Call(*call[:2]) for call in _maker(base).make([LAYOUTS])]
            yield from (_candidate(OperatorSample(call, "in another layout")) for call in layouts)
            yield _candidate(for_inference(altering.with_special(base, "a NaN", "infinities")))
            for call in [base, *(call for call in layouts if (0, "strided") in traits_of(call))]:
                sample = for_inference(altering.with_special(call, "large numbers", "a zero and a tiny number"))
                yield _candidate(sample, altering.FOR_INFERENCE)
            for number, call in enumerate(altering.with_mixed_types(detached(base))):
                yield _candidate(for_inference(call), ("mixed types", number))
            if self._operator.in_place:
                yield _candidate(for_inference(base, is_in_place=True), "in place")
        yield from self._resized(matrix, takes_any_number)

    def _is_too_large(self, call: Call) -> bool:
        """Whether a result would take far more memory than its inputs, as that of ``diagflat`` does."""
        try:
            results = walk.tensors({"result": self._operator.run_eagerly(OperatorSample(call), torch.device("meta"))})
        except Exception:  # its size depends on values
            return False
        return sum(map(torch.numel, results)) > _MAX_RESULT

    def _resized(self, base: Call, takes_any_number: bool) -> Iterator[_Candidate]:
        maker = _maker(base)

        def at(*sizes: tuple[Sizes, int], may_change_options: bool = True) -> list[OperatorSample]:
            wanted = {place: size for group, size in sizes for place in group}
            made = [Call(*call[:2]) for call in maker.resized(base, wanted, Further(SIZES))]
            made = [call for call in made if _PAST_A_TILE not in wanted.values() or not self._is_too_large(call)]
            for call in made if takes_any_number and _PAST_A_TILE in wanted.values() else ():
                altering.put_extremes_last(next(iter(tensors_of(call).values())))
            made += [altering.following_the_shape(base, call) for call in made if may_change_options]
            return list(itertools.islice(filter(self._has_answer, map(for_inference, made)), 1))

        def can_grow(group: Sizes, may_change_options: bool = False) -> bool:
            return bool(at((group, 2 * max(group.values())), may_change_options=may_change_options))

        batch = [{(path, 0): len(tensor)} for path, tensor in list(tensors_of(base).items())[:1] if tensor.dim()]
        dynamic = list(filter(can_grow, maker.groups(base))) or list(filter(can_grow, batch))
        groups = dynamic + [group for group in maker.groups(base) if group not in dynamic and can_grow(group, True)]
        mixes = [[(group, size)] for group in groups for size in (1, _PAST_A_TILE)]
        mixes += [[(a, 1), (b, _PAST_A_TILE)] for a, b in itertools.permutations(groups, 2) if a.keys().isdisjoint(b)]
        for mix in mixes if self._operator.vary is None else ():
            traits = frozenset((place, size) for group, size in mix for place in group)
            yield from (_Candidate(sample, traits) for sample in at(*mix))
        yield from (_candidate(sample) for group in groups for sample in at((group, 0)))
        if dynamic:  # the comparison's own further calls then run that graph at other sizes
            marked = moved(base, None)
            for path, tensor in tensors_of(marked).items():
                internals.mark_dims(tensor, [dim for group in dynamic for other, dim in group if other == path])
            yield _candidate(OperatorSample(marked, "with dynamic sizes"), "dynamic")
