import argparse
import enum
import io
import json
import pickle
import re
import sys
import types
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from megatron_npu.core.dist_checkpointing import ShardedObject, load, load_common_state_dict, load_tensors_metadata
from tests.core.dist_checkpointing.helpers import Touches, known, my_share, refusal, whole
from tests.launcher import run_on_ranks

STORED = {
    "embedding.word_embeddings.weight": known(8, 4, seed=0),
    "decoder.layers.self_attention.linear_qkv.layer_norm_weight": known(2, 4, seed=1),
    "decoder.layers.mlp.linear_fc1.layer_norm_bias": known(2, 4, seed=2),
    "decoder.layers.mlp.experts.experts.linear_fc1.weight": known(2, 3, 6, 4, seed=3),
    "decoder.layers.self_attention.linear_kv_up_proj.layer_norm_weight": known(2, 4, seed=4),
    "mtp.layers.0.transformer_layer.mlp.linear_fc1.layer_norm_weight": known(4, seed=5),
    "mtp.layers.0.transformer_layer.input_layernorm.weight": known(4, seed=6),
}
_embedding, _input_norm, _mlp_norm, _experts, _kv_norm, _mtp_mlp_norm, _mtp_input_norm = STORED.values()
OURS = {
    "embedding.word_embeddings.weight": _embedding,
    "mtp.layers.0.transformer_layer.pre_mlp_layernorm.weight": _mtp_mlp_norm,
    "mtp.layers.0.transformer_layer.input_layernorm.weight": _mtp_input_norm,
} | {
    f"decoder.layers.{layer}.{name}": stack[layer]
    for layer in (0, 1)
    for name, stack in {
        "input_layernorm.weight": _input_norm,
        "pre_mlp_layernorm.bias": _mlp_norm,
        "mlp.experts.experts.linear_fc1.weight": _experts,
        "self_attention.kv_layernorm.weight": _kv_norm,
    }.items()
}


def write_as_upstream(folder, common=None, rng_state=None):
    """Write with torch's own writer, and with classes that can be imported only while it runs."""
    names = ["megatron", "core", "dist_checkpointing", "strategies", "torch"]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for depth in range(len(names)):
            module = types.ModuleType(".".join(names[: depth + 1]))
            patch.setitem(sys.modules, module.__name__, module)
        module.MCoreSavePlan = type("MCoreSavePlan", (dcp.SavePlan,), {"__module__": module.__name__})
        module.AttnBackend = enum.Enum("AttnBackend", ["flash"], module=module.__name__)

        objects = {"decoder.layers.mlp.linear_fc1._extra_state/shard_0_2": [None], "rng/shard_0_1": [rng_state]}
        dcp.save(STORED | objects, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
        index = pickle.loads((folder / ".metadata").read_bytes())
        index.all_local_plans = [
            module.MCoreSavePlan(dcp.default_planner.create_default_local_save_plan(STORED, 1).items)
        ]
        (folder / ".metadata").write_bytes(pickle.dumps(index))
        args = argparse.Namespace(num_layers=2, attention_backend=module.AttnBackend.flash)
        torch.save(common or {"iteration": 3, "args": args}, folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    (folder / "metadata.json").write_text(json.dumps(backends | {f"{name}_version": 1 for name in backends}))


def check_loads(folder, expected):
    request = {key: my_share(key, torch.full_like(tensor, torch.nan)) for key, tensor in expected.items()}
    loaded, missing, _ = load({"model": request}, folder, strict="return_all")
    shares = {key: my_share(key, tensor).data for key, tensor in expected.items()}
    torch.testing.assert_close(loaded["model"], shares, rtol=0, atol=0)
    return missing


def test_stacked_layers_and_fused_norms_load_under_our_names(tmp_path):
    write_as_upstream(tmp_path)
    assert run_on_ranks(2, check_loads, tmp_path, OURS) == [{"rng/shard_0_1"}] * 2
    assert check_loads(tmp_path, STORED) == {"rng/shard_0_1"}
    assert load_tensors_metadata(tmp_path).keys() == STORED.keys()
    common = load_common_state_dict(tmp_path)
    assert (common["iteration"], common["args"].num_layers) == (3, 2)


def test_a_different_number_of_layers_shows(tmp_path):
    write_as_upstream(tmp_path)
    key = "decoder.layers.2.input_layernorm.weight"
    assert f"lacks '{key}'" in refusal(load, {"w": whole(key, torch.zeros(4))}, tmp_path)
    shallow = {key: tensor for key, tensor in OURS.items() if "layers.1." not in key}
    assert check_loads(tmp_path, shallow) == OURS.keys() - shallow.keys() | {"rng/shard_0_1"}


def test_a_flipped_bit_in_upstreams_payload_is_found(tmp_path):
    write_as_upstream(tmp_path)
    path = tmp_path / "__0_0.distcp"
    data = bytearray(path.read_bytes())
    data[data.index(_experts.numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    assert "__0_0.distcp" in refusal(check_loads, tmp_path, OURS)


@pytest.mark.parametrize("name", [".metadata", "common.pt", "__0_0.distcp"])
def test_code_in_a_pickle_is_never_run(tmp_path, name):
    folder, code = tmp_path / "checkpoint", Touches(tmp_path / "touched")
    write_as_upstream(folder, {"x": code} if name == "common.pt" else None, code)
    if name == ".metadata":
        (folder / name).write_bytes(pickle.dumps(code))
    message = refusal(load, {"rng": ShardedObject("rng", None, (1,), (0,))}, folder)
    assert name in message and f"{io.open.__module__}.open" in message
    assert not code.path.exists()


def test_the_checkpoint_recorded_from_upstream(reference_dir):
    expected, experts = {}, {}
    for name, tensor in sorted(load_file(reference_dir / "checkpoint" / "checkpoint_moe.safetensors").items()):
        if name.startswith("state/"):
            key, is_expert = re.subn(r"local_experts\.\d+", "experts", name.removeprefix("state/"))
            if is_expert:
                experts.setdefault(key, []).append(tensor)
            else:
                expected[key] = tensor
    expected |= {key: torch.stack(tensors) for key, tensors in experts.items()}
    folder = reference_dir / "checkpoint" / "iter_0000001"
    assert check_loads(folder, expected) == set()
    assert run_on_ranks(4, check_loads, folder, expected) == [set()] * 4
