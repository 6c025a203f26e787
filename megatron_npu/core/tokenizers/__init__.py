from megatron_npu.core.compat.tokenizers import MegatronTokenizer

__all__ = ["MegatronTokenizer"]
