"""Stores the results and gradients of PyTorch's pools in torch.npz, keyed by call. Requires PyTorch."""

import json
from pathlib import Path

import numpy as np

CALLS = [
    ("max_pool", (8, 7), {"window": 3, "stride": 2, "ceil_mode": True}),
    # On the first axis, rounding up would add a window that starts in the high padding.
    ("max_pool", (5, 8), {"window": (2, 3), "stride": 2, "padding": 1, "ceil_mode": True}),
    ("max_pool", (11, 10), {"window": (3, 2), "stride": (1, 2), "padding": 1, "dilation": (2, 3)}),
    ("max_pool", (18,), {"window": 3, "stride": 4, "dilation": 3, "ceil_mode": True}),
    ("avg_pool", (7, 6), {"window": 2}),
    ("avg_pool", (5, 8), {"window": (2, 3), "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool", (8, 7), {"window": 3, "stride": 2, "padding": 1, "ceil_mode": True, "count_include_pad": False}),
    ("avg_pool", (4, 5, 6), {"window": (2, 3, 4), "stride": (1, 2, 3), "padding": (0, 1, 2), "ceil_mode": True}),
]


def main():
    import torch  # imported here so that doctest collection does not need it

    rng, arrays = np.random.default_rng(0), {}
    for name, image, settings in CALLS:
        x = torch.tensor(rng.integers(-9, 3, (2, 3, *image)).astype(float), requires_grad=True)  # with many ties
        options = {"kernel_size" if key == "window" else key: value for key, value in settings.items()}
        y = getattr(torch.nn.functional, f"{name}{len(image)}d")(x, **options)
        dy = torch.tensor(rng.integers(1, 9, y.shape).astype(float))
        y.backward(dy)
        for role, array in {"x": x, "dy": dy, "y": y, "dx": x.grad}.items():
            arrays[f"{name} {json.dumps(settings)}/{role}"] = array.detach().float().numpy()
    np.savez_compressed(Path(__file__).with_name("torch.npz"), **arrays)


if __name__ == "__main__":
    main()
