"""Which libraries stand behind the layers, for programs that choose a path by version."""

import torch
from packaging.version import Version


def get_torch_version() -> Version:
    return Version(str(torch.__version__))


def is_torch_min_version(version: str, check_equality: bool = True) -> bool:
    """A build's label, such as `+cpu`, does not count."""
    ours = Version(get_torch_version().public)
    return ours >= Version(version) if check_equality else ours > Version(version)


def get_te_version() -> None:
    """No layer uses Transformer Engine, even where it is installed."""


def is_te_min_version(version: str, check_equality: bool = True) -> bool:
    """Always False, so that callers take their path without Transformer Engine."""
    return False
