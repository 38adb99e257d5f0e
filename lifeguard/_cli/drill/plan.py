"""What the command tells each child."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

BUILTIN_MODEL = str(Path(__file__).with_name("builtin.onnx"))
CRASHING_MODEL = str(Path(__file__).with_name("crash.onnx"))
STUCK_MODEL = str(Path(__file__).with_name("stuck.onnx"))


@dataclass(frozen=True)
class Plan:
    model: str
    dimensions: dict[str, int]
    inputs: str | None
    provider: str
    provider_options: dict[str, str]
    folder: str  # private to this drill; the baseline leaves the feed and its outputs here
    load_seconds: float = 0.0  # this and the next come from the baseline
    run_seconds: float = 0.0
    phase: float = 0.5  # how far into a run this trial strikes, from 0 to 1

    @property
    def patience(self) -> float:
        """The seconds after which a trial has hung. It outlasts lifeguard's own exit deadline."""
        return 10 + 10 * (self.load_seconds + self.run_seconds)


def dim_flags(sizes: Mapping[str, int]) -> str:
    """Write sizes as flags to paste into a shell. An axis that was left empty has none."""
    flags = (shlex.quote(f"{name}={size}") for name, size in sizes.items() if size)
    return " ".join(f"--dim {flag}" for flag in flags)
