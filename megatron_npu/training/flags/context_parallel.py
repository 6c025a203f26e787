"""What start-up says about the flags of context parallelism."""

from collections.abc import Iterator

from megatron_npu.core.context_parallel.method import layers_with_own_method, method_in_training
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def context_parallel_notices(config: TransformerConfig) -> Iterator[str]:
    features, size = config.features, config.context_parallel_size
    if features.fix_sub_seq_length > 0:
        yield (
            f"--fix-sub-seq-length cuts attention every {features.fix_sub_seq_length} tokens and nowhere else, "
            "whatever the documents; it is meant for timing"
        )
    methods = [method_in_training(config, size, layer) for layer in layers_with_own_method(config)]
    yield from dict.fromkeys(notice for method in methods for notice in method.notices)
    if any(method.ring > 1 for method in methods):
        yield f"context parallelism runs as {', or by layer as '.join(dict.fromkeys(map(str, methods)))}"
    if len(methods) not in (1, config.num_layers):
        yield f"--cp-comm-type has {len(methods)} entries for {config.num_layers} layers; later layers take the last"
    has_ring = any(method.ring > 1 and not method.gathers for method in methods)
    is_hybrid = any(method.ulysses > 1 < method.ring for method in methods)
    unused = {
        "--ulysses-degree-in-cp": features.ulysses_degree_in_cp and not is_hybrid,
        "--hierarchical-context-parallel-sizes": config.hierarchical_context_parallel_sizes and not is_hybrid,
        "--cp-window-size": features.cp_window_size != 1 and not has_ring,
        "--use-cp-send-recv-overlap": features.use_cp_send_recv_overlap and not has_ring,
        "--use-fused-ring-attention-update": features.use_fused_ring_attention_update
        and all(method.ring == 1 for method in methods),
    }
    if flags := [flag for flag, is_unused in unused.items() if is_unused]:
        yield f"{methods[0] if size > 1 else 'a run without context parallelism'} has no use for {', '.join(flags)}"
