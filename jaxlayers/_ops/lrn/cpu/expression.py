"""Expression graphs for tracing the LRN formula.

A window sum reads neighbouring channels, so each one starts a new stage: a separate loop over the block.
"""

import dataclasses
import operator
from collections.abc import Callable
from types import SimpleNamespace

from jaxlayers._codegen import elementary
from jaxlayers._codegen.values import Vector


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """An input, an elementwise `function` of `operands`, or a sum of one operand over `window`."""

    function: Callable[..., Vector] | None = None
    operands: tuple["Expression | float", ...] = ()
    window: tuple[int, int] | None = None  # (below, above), in channels

    @property
    def children(self) -> list["Expression"]:
        return [operand for operand in self.operands if isinstance(operand, Expression)]

    @property
    def stage(self) -> int:
        """The first stage that can compute this expression."""
        return max((child.stage for child in self.children), default=0) + (self.window is not None)

    def list_nodes(self) -> list["Expression"]:
        """Returns this expression and its distinct subexpressions, in topological order."""
        return list(dict.fromkeys([*(node for child in self.children for node in child.list_nodes()), self]))

    def __add__(self, other: "Expression | float") -> "Expression":
        return Expression(operator.add, (self, other))

    def __sub__(self, other: "Expression | float") -> "Expression":
        return Expression(operator.sub, (self, other))

    def __mul__(self, other: "Expression | float") -> "Expression":
        return Expression(operator.mul, (self, other))

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return Expression(operator.truediv, (self, other))

    __radd__, __rmul__ = __add__, __mul__


def sum_window(values: Expression, below: int, above: int) -> Expression:
    return Expression(operands=(values,), window=(below, above))


def _lift_function(function: Callable[[Vector], Vector]) -> Callable[[Expression], Expression]:
    return lambda operand: Expression(function, (operand,))


FUNCTIONS = SimpleNamespace(**{name: _lift_function(getattr(elementary, name)) for name in elementary.__all__})
