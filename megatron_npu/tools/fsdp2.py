"""Train a Hugging Face model as it is, with FSDP, TP, EP and CP. Flags win over the file."""

from collections.abc import Sequence

from megatron_npu.training.flags.config_file import describe_keys


def main(argv: Sequence[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        print(f"usage: megatron-npu fsdp2 [CONFIG.yaml] [--section.key value]...\n\n{__doc__}\n{describe_keys()}")
        return
    from megatron_npu.training.engines.fsdp2.training import launch  # slow to import

    launch(argv)
