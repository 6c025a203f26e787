"""The KV cache under Megatron's later names."""

from megatron_npu.core.inference.base_context import BaseInferenceContext
from megatron_npu.core.inference_params import InferenceParams

__all__ = ["BaseInferenceContext", "StaticInferenceContext"]

StaticInferenceContext = InferenceParams
