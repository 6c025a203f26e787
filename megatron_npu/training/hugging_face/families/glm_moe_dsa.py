"""GLM-5 and 5.2: DeepSeek-V3.2, with an indexer whose RoPE pairs neighbours, and layers that share its choice."""

from collections.abc import Iterator
from types import SimpleNamespace

from megatron_npu.core.transformer.sparse_options import CHOOSES, SHARES, has_indexer
from megatron_npu.training.hugging_face.families.deepseek_v32 import DEEPSEEK_V32
from megatron_npu.training.hugging_face.families.family import Config

_LETTERS = {"full": CHOOSES, "shared": SHARES}
_SCHEDULE = {"index_topk_freq": 1, "index_skip_topk_offset": 2}


def _read(config: Config, options: Config) -> Iterator[str]:
    """As in transformers, `indexer_types` wins over the pattern, and that over the frequency."""
    yield from DEEPSEEK_V32.read_more(config, options)
    options.update({key: max(int(config[key]), least) for key, least in zip(_SCHEDULE, (1, 0), strict=True)})
    options["index_topk_pattern"], layers = None, range(config["num_hidden_layers"])
    schedule = SimpleNamespace(**options)
    scheduled = "".join(CHOOSES if has_indexer(schedule, layer) else SHARES for layer in layers)
    listed = config.get("indexer_types") or config.get("index_topk_pattern") or scheduled
    pattern = "".join(_LETTERS.get(kind, kind) for kind in listed[: len(layers)])
    if len(pattern) != len(layers) or set(pattern) - {CHOOSES, SHARES} or pattern[0] != CHOOSES:
        yield "needs indexer_types that begin with full, and are full or shared for each layer; restore the original"
    elif pattern != scheduled:
        options["index_topk_pattern"] = pattern


def _describe(settings: Config) -> Config:
    pattern = "".join(getattr(layer.mixer, "index_topk_pattern", CHOOSES) for layer in settings["layers"])
    return DEEPSEEK_V32.describe_more(settings) | {
        "indexer_rope_interleave": True,
        "indexer_types": ["full" if letter == CHOOSES else "shared" for letter in pattern],
        "index_topk_pattern": pattern if SHARES in pattern else None,
    }


GLM_MOE_DSA = DEEPSEEK_V32.variant(
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    other_names=("glm5", "glm52"),
    settings={"index_share_for_mtp_iteration": "index_share_for_mtp_iteration"},
    fixed={"apply_rope_no_in_complex": True},
    defaults={"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"index_n_heads": 32, "index_share_for_mtp_iteration": False, **_SCHEDULE},
    required={"indexer_rope_interleave": True},
    read_more=_read,
    describe_more=_describe,
)
