import enum

from megatron_npu.core.enums import ModelType

__all__ = ["AttnMaskType", "ModelType"]


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2
    no_mask = 3
    arbitrary = 5
