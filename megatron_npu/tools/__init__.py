"""The sub-commands of `megatron-npu`."""
