from megatron_npu.core.inference_params import BaseInferenceContext as BaseInferenceContext
from megatron_npu.core.inference_params import InferenceParams as StaticInferenceContext  # noqa: F401
