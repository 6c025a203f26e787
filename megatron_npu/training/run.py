"""`Run` is the name that `MegatronEngine` had in the first release."""

from megatron_npu.training.engines.megatron.engine import MegatronEngine

Run = MegatronEngine
