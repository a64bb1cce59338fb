"""The results file of one kernel family, as `shipped_results` reads it. As a script, prints device info."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any, Self

import jax

import jaxlayers as jl
from jaxlayers._dispatch.shipped_results import Measurement


@dataclasses.dataclass(kw_only=True)
class Results:
    platform: str
    device: str
    versions: dict[str, str]
    implementation: str
    family: str
    tests_passed: bool = False
    failures: list[str] = dataclasses.field(default_factory=list)
    measurements: list[Measurement] = dataclasses.field(default_factory=list)

    @classmethod
    def read_json(cls, path: Path) -> Self:
        fields = json.loads(path.read_text("utf-8"))
        return cls(**fields | {"measurements": [Measurement(**row) for row in fields["measurements"]]})

    def write_json(self, path: Path) -> None:
        """Replaces `path` atomically, since the process may be killed at any time."""
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n", "utf-8")
        temporary_path.replace(path)

    @property
    def is_successful(self) -> bool:
        """Whether every test and measurement ran and gave correct results, regardless of speed."""
        return not self.failures and all(
            entry.variants and not (entry.wrong or entry.errors) for entry in self.measurements
        )

    def group_by_kind(self) -> dict[str, list[Measurement]]:
        groups: dict[str, list[Measurement]] = {}
        for measurement in self.measurements:
            groups.setdefault(f"{measurement.kernel}: {measurement.kind}", []).append(measurement)
        return groups


def _get_device_info() -> dict[str, Any]:
    device = jax.local_devices()[0]
    versions = {"jaxlayers": jl.__version__, "jax": jax.__version__, "jaxlib": importlib.metadata.version("jaxlib")}
    versions["runtime"] = device.client.platform_version
    return {"platform": device.platform, "device": device.device_kind, "versions": versions}


if __name__ == "__main__":
    print(json.dumps(_get_device_info()))
