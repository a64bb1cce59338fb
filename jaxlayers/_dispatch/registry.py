"""The registry of a layer's implementations, and the selection among them."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from jaxlayers._core.arguments import quote_names
from jaxlayers._dispatch import autotune_cache, shipped_results
from jaxlayers._dispatch.descriptor import OpDescriptor
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target

LOGGER = logging.getLogger("jaxlayers")


class Registry[T: OpDescriptor]:
    """A layer's implementations. Every op and target must have at least one candidate with a cost estimate."""

    def __init__(self, *implementations: Implementation[T]) -> None:
        self.by_name = {each.name: each for each in implementations}
        self.names = ("auto", *self.by_name)

    def select_implementation(self, op: T, target: Target) -> Implementation[T]:
        """Returns the implementation that `op` requests, or else autotune's choice, or else the heuristic's."""
        selected, reason = self._select_with_reason(op, target)
        LOGGER.debug('%s, %s: "%s", %s', op.layer_name, op.pass_name, selected.name, reason)
        return selected

    def _select_with_reason(self, op: T, target: Target) -> tuple[Implementation[T], str]:
        if requested := self.get_named_implementation(op):
            self.require_support(requested, op, target)
            return requested, "requested by name"
        if (selections := _recorded_selections.get()) is not None:
            selections.append(Selection(self, op, target))
        cached = autotune_cache.load_result(op, target)
        tuned = self.by_name.get(cached.choice) if cached else None
        if tuned and _is_candidate(tuned, op, target):
            return self.get_best_variant(tuned.name, op, target), "selected by autotune"
        return self._apply_heuristic(op, target)

    def get_best_variant(self, name: str, op: T, target: Target) -> Implementation[T]:
        """Returns implementation `name` in its best variant according to the shipped results, or in its default one."""
        return shipped_results.find_measured_best([self.by_name[name]], op, target) or self.by_name[name]

    def get_named_implementation(self, op: T) -> Implementation[T] | None:
        """Returns the implementation that `op` requests, or None if that is "auto" or lacks the pass."""
        requested = self.by_name.get(op.implementation)
        return requested if requested and requested.has_pass(op) else None

    def require_support(self, requested: Implementation[T], op: T, target: Target) -> None:
        if reason := requested.get_unsupported_reason(op, target):
            supported = [name for name, other in self.by_name.items() if other.supports(op, target)]
            raise ValueError(
                f'{op.api_name}: implementation="{requested.name}" {reason}, so it cannot run the '
                f"{op.pass_name} pass of {op.layer_name} in {op.operands[0].dtype}. "
                f"These can: {quote_names(['auto', *supported])}."
            )

    def list_candidates(self, op: T, target: Target) -> list[Implementation[T]]:
        """Returns the implementations that "auto" may select."""
        return [each for each in self.by_name.values() if _is_candidate(each, op, target)]

    def estimate_costs(self, op: T, target: Target) -> dict[str, float]:
        """Returns the cost of each candidate that has an estimator, by name."""
        return {
            name: each.estimate_cost(op, target)
            for name, each in self.by_name.items()
            if each.estimate_cost and _is_candidate(each, op, target)
        }

    def select_by_heuristic(self, op: T, target: Target) -> Implementation[T]:
        """Returns the fastest candidate in the shipped results, or else the one with the lowest estimated cost."""
        return self._apply_heuristic(op, target)[0]

    def _apply_heuristic(self, op: T, target: Target) -> tuple[Implementation[T], str]:
        fastest = shipped_results.find_measured_best(self.by_name.values(), op, target)
        if fastest and _is_candidate(fastest, op, target):
            return fastest, f"measured fastest on {target.device_kind}"
        costs = self.estimate_costs(op, target)
        names = [name for name in costs if self.by_name[name].is_preferred] or list(costs)
        reason = f"estimated fastest of {quote_names(names)}" if len(names) > 1 else "the only eligible candidate"
        if fallback_reason := self.get_fallback_reason(op, target):
            reason += f", since {fallback_reason}"
        return self.by_name[min(names, key=costs.__getitem__)], reason

    def get_fallback_reason(self, op: T, target: Target) -> str | None:
        """Returns why no preferred implementation for `target` is a candidate, or None if one is or none exists."""
        preferred = [each for each in self.by_name.values() if each.is_preferred and each.platform == target.platform]
        if not preferred or any(_is_candidate(each, op, target) for each in preferred):
            return None
        reason = preferred[0].get_unsupported_reason(op, target) or "would not amortize its compile time on this op"
        return f'"{preferred[0].name}" {reason}'


def _is_candidate[T: OpDescriptor](implementation: Implementation[T], op: T, target: Target) -> bool:
    return implementation.is_automatic(op, target) and implementation.supports(op, target)


class Selection(NamedTuple):
    """The inputs of one dispatch by "auto"."""

    registry: Registry[Any]
    descriptor: OpDescriptor
    target: Target


_recorded_selections: ContextVar[list[Selection] | None] = ContextVar("selections", default=None)


@contextlib.contextmanager
def record_selections() -> Iterator[list[Selection]]:
    """Yields a list that receives the selections of all programs lowered within the context."""
    selections: list[Selection] = []
    token = _recorded_selections.set(selections)
    try:
        yield selections
    finally:
        _recorded_selections.reset(token)
