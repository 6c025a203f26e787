from megatron_npu.core.transformer.moe.token_dispatcher import MoEAlltoAllSEQTokenDispatcher  # noqa: F401
