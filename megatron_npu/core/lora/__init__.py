"""Low-rank adaptation: y = Wx + (alpha / r) BAx, with W and all else frozen. docs/lora.md describes it."""

from megatron_npu.core.lora.config import LoraConfig
from megatron_npu.core.lora.loading import load_adapters, merge_adapters
from megatron_npu.core.lora.transform import adapter_entries, adapters_off, apply_lora, base_entries, lora_config_of
from megatron_npu.core.parameters.adapter import LowRank

__all__ = [
    "LoraConfig",
    "LowRank",
    "adapter_entries",
    "adapters_off",
    "apply_lora",
    "base_entries",
    "load_adapters",
    "lora_config_of",
    "merge_adapters",
]
