"""Tiny configs and models, and the moves between a rank's shards and whole tensors under their global names."""

import dataclasses
import zlib

import torch
import torch.nn.functional as F

from megatron_npu.core import FeatureConfig, parallel_state
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.core.parameters.sharding import global_name, sharding_of
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from tests import rounding

VOCABULARY = 37  # odd, so that TP has to pad it
LENGTH = 8
# Relative to a tensor's largest element. `python -m tests.rounding` shows the margin that each leaves for rounding.
GRADIENT_TOLERANCE, WEIGHT_TOLERANCE = 1e-4, 2e-6
LAYOUT_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
DENSE = {
    "num_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "ffn_hidden_size": 24,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "normalization": "RMSNorm",
    "qk_layernorm": True,
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
}
MOE = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 8,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
    "moe_aux_loss_coeff": 0.5,
    "moe_z_loss_coeff": 0.1,
}
MLA = {
    "multi_latent_attention": True,
    "num_query_groups": None,
    "q_lora_rank": 10,
    "kv_lora_rank": 6,
    "qk_head_dim": 3,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 5,
    "rotary_base": 20,
    "rotary_scaling_factor": 4,
    "max_position_embeddings": 64,
    "beta_fast": 4,
    "mscale": 1.5,
    "mscale_all_dim": 0.5,
}
# GPT-OSS's biases and activation, with a limit that clamps many values.
BIASED = {"add_bias_linear": True, "activation_func": F.gelu, "quick_geglu": True}
BIASED |= {"glu_linear_offset": 1.0, "activation_func_clamp_value": 1.0}
MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.7}
OVERLAP = {"moe_alltoall_overlap_comm": True, "moe_overlap_groups": 3}


def tiny_config(**settings):
    """Takes fields of TransformerConfig and FeatureConfig alike, and tp, ep, ... for the parallel sizes."""
    settings = {LAYOUT_FIELDS.get(name, name): value for name, value in {**DENSE, **settings}.items()}
    settings.setdefault("sequence_parallel", settings.get("tensor_model_parallel_size", 1) > 1)
    features = {
        field.name: settings.pop(field.name) for field in dataclasses.fields(FeatureConfig) if field.name in settings
    }
    config_class = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    return config_class(**settings, features=FeatureConfig(**features))


def use_layout(config):
    parallel_state.destroy_model_parallel()
    sizes = {name: getattr(config, name) for name in LAYOUT_FIELDS.values()}
    parallel_state.initialize_model_parallel(**sizes, v_shaped_pipeline=bool(config.features.schedules_method))


def tiny_gpt(config, **options):
    stage = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    options = {"position_embedding_type": "rope", **stage, **options}
    return GPTModel(config, get_gpt_decoder_block_spec(config), VOCABULARY, LENGTH, **options)


def named_shards(model):
    """The global name, the tensor and the sharding record of all that a model saves."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        yield global_name(model, name), tensor, sharding_of(tensor)


def randomize(models, seed=0):
    """Fill each shard from a random whole tensor, the same on every rank. Returns the whole ones, of all stages."""
    shapes = [None] * torch.distributed.get_world_size() if torch.distributed.is_initialized() else [None]
    shapes[0] = own = {name: sharding.global_shape for model in models for name, _, sharding in named_shards(model)}
    if len(shapes) > 1:
        torch.distributed.all_gather_object(shapes, own)
    weights = {}
    for name, shape in {name: shape for stage in shapes for name, shape in stage.items()}.items():
        whole = 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed + zlib.crc32(name.encode())))
        weights[name] = whole + name.endswith("norm.weight")
    for model in models:
        fill(model, weights)
    return {name: whole.requires_grad_() for name, whole in weights.items()}


def widened(weights):
    """In float64, so that the reference adds no rounding of its own."""
    return {name: whole.detach().double().requires_grad_() for name, whole in weights.items()}


def fill(model, weights):
    for name, tensor, sharding in named_shards(model):
        for box in sharding.boxes:
            box.view(tensor).copy_(weights[name].detach()[box.region])


def assert_close(actual, expected, what, tolerance=1e-5, scale=None):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape, f"{what}: shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if expected.numel():
        scale = max(float(expected.detach().abs().max() if scale is None else scale), 1e-6)
        error = float((actual.detach() - expected.detach()).abs().max()) / scale
        rounding.record(error, tolerance)
        assert error <= tolerance, f"{what} differs by {error:.2e}"


def assert_figures_close(actual, expected, tolerance=1e-5):
    """Two dicts of numbers, such as losses."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(*torch.tensor([actual[name], expected[name]], dtype=torch.float64), name, tolerance)


def assert_shards_equal(model, expected, read, tolerance=GRADIENT_TOLERANCE):
    """`read(parameter)`, such as its gradient, against the matching boxes of the whole tensor."""
    checked = 0
    for name, tensor, sharding in named_shards(model):
        if tensor.requires_grad:
            for box in sharding.boxes:
                whole = expected[name]
                assert_close(box.view(read(tensor)), whole[box.region], name, tolerance, whole.detach().abs().max())
                checked += 1
    return checked


def grads_of(weights):
    return {name: torch.zeros_like(whole) if whole.grad is None else whole.grad for name, whole in weights.items()}


def main_grad(param):
    return param.main_grad
