"""What start-up says about the flags of gated DeltaNet."""

from collections.abc import Iterator

from megatron_npu.core.context_parallel.method import method_in_training
from megatron_npu.core.transformer.delta_net_options import DeltaNetOptions, delta_net_pattern
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.options import flags_of, options_of


def delta_net_notices(config: TransformerConfig) -> Iterator[str]:
    if not any(delta_net_pattern(config)):
        fields = (field for field, _ in options_of(DeltaNetOptions))
        if given := [flags_of(each)[0] for each in fields if getattr(config, each.name) not in (each.default, 0, 1)]:
            yield f"no layer has DeltaNet (see --full-attention-interval), so there is no use for {', '.join(given)}"
        return
    size, heads = config.context_parallel_size, config.linear_num_key_heads // config.tensor_model_parallel_size
    if method_in_training(config, size).ring > 1:
        yield "the DeltaNet layers run context parallelism as Ulysses, since their state needs the tokens in order"
    if heads % size:
        yield (
            f"{size} context-parallel ranks cannot share {heads} of DeltaNet's key heads equally, so heads of zeros "
            "fill the gaps; the result is the same, but the work on those is wasted"
        )
