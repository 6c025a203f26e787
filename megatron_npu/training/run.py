"""A short name for Megatron's engine, which benchmarks build to time its `train_step`."""

from megatron_npu.training.engines.megatron.engine import MegatronEngine

Run = MegatronEngine
