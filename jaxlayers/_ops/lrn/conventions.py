"""Each framework's LRN defaults and window alignment."""

from typing import Literal, NamedTuple

from jaxlayers._core import arguments
from jaxlayers._ops.lrn.formula import Formula

Convention = Literal["onednn", "torch", "onnx", "tensorflow"]


class _Convention(NamedTuple):
    size: int | None  # None where the framework requires it
    alpha: float
    beta: float
    axis: int | None  # None where the framework's arrays are channels first
    even_extension: tuple[int, int] | None  # added to (below, above) for an even size; None if that is an error
    is_alpha_divided: bool = True


_CONVENTIONS: dict[Convention | None, _Convention] = {
    None: _Convention(5, 1.0, 0.75, -1, None),
    "onednn": _Convention(5, 1.0, 0.75, None, (0, 0)),
    "torch": _Convention(None, 1e-4, 0.75, None, (1, 0)),
    "onnx": _Convention(None, 1e-4, 0.75, None, (0, 1)),
    "tensorflow": _Convention(11, 1.0, 0.5, -1, None, is_alpha_divided=False),
}
_CONVENTION_NAMES = tuple(name for name in _CONVENTIONS if name)


def resolve_settings(
    size: int | None,
    alpha: float | None,
    beta: float | None,
    k: float | None,
    axis: int | None,
    convention: Convention | None,
) -> tuple[Formula, int]:
    """Validates the settings, fills in the defaults of `convention`, and returns the formula and the channel axis."""
    if convention is not None:
        arguments.check_choice("lrn", "convention", convention, _CONVENTION_NAMES)
    defaults = _CONVENTIONS[convention]
    if size is None and defaults.size is None:
        raise ValueError(f'lrn: size is required with convention="{convention}", which has no default. Try size=5.')
    if axis is None and defaults.axis is None:
        raise ValueError(
            f'lrn: axis is required with convention="{convention}", whose arrays are channels first. '
            "Pass axis=1 for (batch, channels, ...), or axis=-1 for (batch, ..., channels)."
        )
    size = arguments.check_integer("lrn", "size", defaults.size if size is None else size, minimum=1)
    axis = arguments.check_integer("lrn", "axis", defaults.axis if axis is None else axis)
    alpha = arguments.check_real("lrn", "alpha", defaults.alpha if alpha is None else alpha, minimum=0)
    beta = arguments.check_real("lrn", "beta", defaults.beta if beta is None else beta)
    k = arguments.check_real("lrn", "k", 1.0 if k is None else k)
    if k <= 0:
        raise ValueError(f"lrn: k must be above 0 to avoid division by zero, but got {k}.")
    extension = (0, 0) if size % 2 else defaults.even_extension
    if extension is None:
        advice = (
            "TensorFlow's size is 2 * depth_radius + 1."
            if convention
            else 'Use an odd size, or choose convention="onednn" (uses size - 1), "torch" (one more channel '
            'below) or "onnx" (one more channel above).'
        )
        raise ValueError(f"lrn: size={size} is even, so its window has no centre. {advice}")
    radius, scale = (size - 1) // 2, alpha / size if defaults.is_alpha_divided else alpha
    return Formula(radius + extension[0], radius + extension[1], scale, beta, k), axis
