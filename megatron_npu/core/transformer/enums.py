import enum

from megatron_npu.core.enums import ModelType

__all__ = ["AttnBackend", "AttnMaskType", "ModelType"]


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2
    no_mask = 3
    arbitrary = 5


class AttnBackend(enum.Enum):
    """Megatron's choice between kernels of equal result. Here the device and the features choose."""

    flash = 1
    fused = 2
    unfused = 3
    local = 4
    auto = 5
