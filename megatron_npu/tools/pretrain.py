"""`megatron-npu pretrain`: the same job as `pretrain_gpt.py`, or with `--stage` as `posttrain_gpt.py`."""

from collections.abc import Sequence

from megatron_npu.core.enums import ModelType
from megatron_npu.training import gpt, pretrain


def main(argv: Sequence[str] | None = None) -> None:
    job = gpt.datasets_provider, gpt.model_provider, ModelType.encoder_or_decoder, gpt.forward_step
    pretrain(*job, argv=argv, task_provider=gpt.task_provider)
