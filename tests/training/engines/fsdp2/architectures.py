"""Any of transformers' causal language models at toy size, made by shrinking its default config."""

import copy

import pytest
import torch

from tests.training.hugging_face.models import VOCABULARY

LAYERS = 4
_MOST_PARAMETERS = 5_000_000
# Each size, under the names that configs give it.
_SIZES = [
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (64, "max_position_embeddings n_positions max_seq_len max_target_positions context_length mamba_d_ssm"),
    (64, "ngram_vocab_size_base shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab"),
    (32, "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size"),
    (32, "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width"),
    (32, "out_hidden_size attention_hidden_size input_embedding_size output_embedding_size ple_embed_dim"),
    (32, "vision_output_dim projector_input_dim projector_output_dim ext_pw_out_channel nemo_conv_channels"),
    (24, "intermediate_size ffn_dim n_inner d_inner d_ff dff dim_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim"),
    (24, "intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_dim dense_mlp_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank"),
    (16, "expert_ffn_hidden_size kv_lora_rank o_lora_rank mamba_d_head mamba_head_dim num_position_embeddings"),
    (16, "image_size index_head_dim qk_head_dim mamba_headdim attention_head_dim"),
    (8, "head_dim global_head_dim d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim"),
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim state_size ssm_state_size mamba_d_state"),
    (8, "chunk_size mamba_chunk_size sliding_window hidden_size_per_layer_input laurel_rank patch_size index_topk"),
    (8, "swa_head_dim rotary_dim shared_experts_intermediate_size"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads num_key_value_heads"),
    (4, "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads"),
    (4, "linear_num_value_heads mamba_num_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads"),
    (4, "index_n_heads split_ngram_parts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts linear_num_key_heads"),
    (2, "zero_expert_num o_groups"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth pad_token_id decoder_start_token_id"),
    (24, "mlp_only_intermediate_size conv_output_size"),
    (1, "num_expert_group"),
    (0, "num_kv_shared_layers bos_token_id eos_token_id"),
]
_SHRUNK = {name: size for size, names in _SIZES for name in names.split()}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 8, "compress_ratio": 2}
# What shrinking gets wrong.
_CORRECTIONS = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 8, "n_recurrent_layers": 4, "n_input_layers": 2, "n_output_layers": 2}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 3}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 8, "attn_resolutions": [1]},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 1, "L_cycles": 1, "L_bp_cycles": [1]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "index_layers": [1], "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "hybrid_layer_ids": [1, 3], "n_mamba_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_model_types():
    auto = pytest.importorskip("transformers.models.auto.modeling_auto")
    return sorted(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(settings):
    layers = next((settings[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if settings.get(key)), None)
    small = {}
    for key, value in settings.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            value = _shrunk(value)
        elif isinstance(value, list | tuple) and len(value) == layers:  # one for each layer: keep every kind
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = [_SHRUNK.get(key, kinds[index % len(kinds)]) for index in range(LAYERS)]
        elif key in _SHRUNK and (type(value) is int or (value is None and ("expert" in key or key == "head_dim"))):
            value = _SHRUNK[key]
        elif isinstance(value, float) and any(word in key for word in ("drop", "jitter")):
            value = 0.0
        elif key in ("initializer_range", "init_std") and value:
            value = 0.1
        elif key == "is_decoder":
            value = True
        small[key] = value
    return small | _CORRECTIONS.get(settings.get("model_type"), {})


def toy_model(model_type, seed=0, **changes):
    """Where the folder of a real model holds more than the language model, such as a vision tower, so does this."""
    transformers = pytest.importorskip("transformers")
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind().to_dict()) | changes
    config = kind.from_dict(settings)
    is_whole = "text_config" in settings and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    models = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = models.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{size} parameters")
    torch.manual_seed(seed)
    model = models.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # norms, biases and buffers start alike, which would hide one that is not loaded
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.02 * torch.randn_like(tensor))
    return model.eval()
