from megatron_npu.core.compat.inference import *  # noqa: F403
from megatron_npu.core.inference_params import InferenceParams as StaticInferenceContext  # noqa: F401
