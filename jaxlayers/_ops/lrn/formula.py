"""The forward and backward LRN formulas, generic over each back end's arithmetic and window sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax

# (values, below, above) -> for each channel c, the zero-padded sum of channels c - below to c + above.
type WindowSum[Values: Any] = Callable[[Values, int, int], Values]


class Formula(NamedTuple):
    """`y = x * base ** -beta`, where `base = k + scale * window_sum(x**2)`."""

    below: int
    above: int
    scale: float
    beta: float
    k: float

    @property
    def size(self) -> int:
        return self.below + 1 + self.above

    def clip_window(self, channels: int) -> "Formula":
        """Returns an equivalent formula whose window extends at most `channels - 1` in each direction."""
        max_radius = max(channels - 1, 0)
        return self._replace(below=min(self.below, max_radius), above=min(self.above, max_radius))

    def apply[Values: Any](
        self,
        sum_window: WindowSum[Values],
        x: Values,
        dy: Values | None = None,
        *,
        functions: Any = lax,
        power: Callable[[Any, float], Values] | None = None,
    ) -> Values:
        """Returns y for `x`, or dx if `dy` is given. The values may be of any type that has +, -, * and /.

        `functions` provides exp, log, rsqrt and sqrt. `power(base, exponent)`, if given, replaces those and division.
        """
        base = self.k + self.scale * sum_window(x * x, self.below, self.above)
        values = x if dy is None else dy
        # These exponents allow a negative base, which a logarithm-based `power` does not.
        power = None if self.beta in (0, 1) else power
        scaled = values * power(base, -self.beta) if power else self._normalize_values(values, base, functions)
        if dy is None:
            return scaled
        ratios = scaled * x * power(base, -1) if power else scaled * x / base
        # The transpose of a window sum is the sum over the mirrored window.
        ratio_sums = sum_window(ratios, self.above, self.below)
        return scaled - (2 * self.scale * self.beta) * x * ratio_sums

    def _normalize_values[Values: Any](self, values: Values, base: Values, functions: Any) -> Values:
        """Returns `values * base ** -beta`. Square roots, or exp and log, are several times faster than `pow`."""
        if self.beta == 1:
            return values / base
        if self.beta == 0.5:
            return values * functions.rsqrt(base)
        if self.beta == 0.75:
            root = functions.rsqrt(base)
            return values * (root * functions.sqrt(root))
        return values * functions.exp(-self.beta * functions.log(base)) if self.beta else values
