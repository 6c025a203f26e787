"""Training from Megatron's checkpoints. The `mp_rank_*` ones are cut here, from whole tensors of our own."""

import argparse
import io
import itertools
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing.folders import write_tracker
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.core.dist_checkpointing.helpers import Touches
from tests.training.checkpointing.npu_pickles import saving_as_on_an_npu
from tests.training.commands import EP, FAST, MOE, TP, figures, logged_steps, pretrain_on, refusal_on

MODEL = f"{MOE} --num-layers 3 --vocab-size 63 --moe-shared-expert-intermediate-size 8 --add-qkv-bias"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The weights after two steps, and the steps that follow with a fresh optimizer."""
    root = tmp_path_factory.mktemp("source")
    pretrain_on(1, f"{MODEL} --save {root} --exit-interval 2 --no-save-optim")
    tensors = dist_checkpointing.load_plain_tensors(root / "iter_0000002")
    weights = {key: value for key, value in tensors.items() if key.endswith((".weight", ".bias"))}
    weights = {key: value for key, value in weights.items() if not key.startswith("optimizer")}
    return weights, figures(pretrain_on(1, f"{MODEL} --load {root}"))


def share(name, whole, rank, size):
    if "linear_fc1" in name:
        return torch.cat([half.chunk(size)[rank] for half in whole.chunk(2)])
    if re.search(r"linear_(proj|fc2)\.weight", name):
        return whole.chunk(size, 1)[rank].clone()
    return (whole.chunk(size)[rank] if re.search("linear_qkv|word_embeddings|output_layer", name) else whole).clone()


def expert_entries(name, matrices, style):
    number, kind = name.split("linear_fc")[1].split(".")
    if style == "grouped":
        memory = torch.stack([matrix.T for matrix in matrices])
        return {f"mlp.experts.weight{number}": memory.view(32, -1) if number == "1" else memory.view(-1, 32)}
    pattern = "linear_fc{1}.{2}{0}" if style == "engine" else "local_experts.{0}.linear_fc{1}.{2}"
    return {"mlp.experts." + pattern.format(local, number, kind): matrix for local, matrix in enumerate(matrices)}


def write_rank_files(root, weights, tp=1, pp=1, ep=1, chunks=1, noop=None, style="sequential", extend=False, **more):
    flags = more.pop("flags", {})
    slots = [0, 1, 2]
    if noop is not None:
        slots.insert(noop, None)
    per_stage = len(slots) // (pp * chunks)
    for t, p, e in itertools.product(range(tp), range(pp), range(ep)):
        state = {}
        for chunk in range(chunks):
            returns = chunk % 2 and flags.get("schedules_method") == "dualpipev"
            stage, model = chunk * pp + (pp - 1 - p if returns else p), {}
            for key, whole in weights.items():
                if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", key)):
                    if stage == (0 if key.startswith("embedding") else pp * chunks - 1):
                        model[key] = share(key, whole, t, tp)
                elif (slot := slots.index(int(match[1]))) // per_stage == stage:
                    name = match[2]
                    if ".experts.experts." not in name:
                        fused = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
                        entries = {fused if style == "engine" else name: share(name, whole, t, tp)}
                    elif extend:
                        entries = expert_entries(name, [m.clone() for m in whole.chunk(ep * tp)[e * tp + t]], style)
                    else:
                        entries = expert_entries(name, [share(name, m, t, tp) for m in whole.chunk(ep)[e]], style)
                    entries["self_attention.linear_qkv._extra_state"] = io.BytesIO() if style == "engine" else None
                    model |= {f"decoder.layers.{slot % per_stage}.{name}": value for name, value in entries.items()}
            state[f"model{chunk}" if chunks > 1 else "model"] = model
        state["args"] = argparse.Namespace(
            **{"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep},
            **{"num_layers": len(slots), "noop_layers": None if noop is None else str(noop), "num_experts": 4},
            **{"swiglu": True, "moe_tp_extend_ep": extend, "consumed_train_samples": 16, "num_attention_heads": 4},
            **flags,
        )
        state |= {"iteration": 2, "checkpoint_version": 3.0, "rng_state": [{"np": np.random.get_state()}], **more}
        folder = root / "iter_0000002" / (f"mp_rank_{t:02d}" + f"_{p:03d}" * (pp > 1) + f"_{e:03d}" * (ep > 1))
        folder.mkdir(parents=True)
        torch.save(state, folder / "model_optim_rng.pt")
    write_tracker(root, 2)


@pytest.mark.parametrize(
    ("cut", "ranks", "layout"),
    [
        ({"pp": 2, "ep": 2, "chunks": 2, "noop": 1, "style": "grouped"}, 2, f"{EP} {FAST}"),
        ({"pp": 2, "ep": 2, "chunks": 2, "noop": 1, "style": "grouped"}, 1, "--num-layers 4 --noop-layers 1"),
        ({"tp": 2, "ep": 2, "style": "grouped"}, 1, ""),
        ({"tp": 2, "pp": 3, "style": "engine"}, 2, TP),
        ({"tp": 2, "ep": 2, "extend": True}, 1, FAST),
        ({"pp": 2, "chunks": 2, "noop": 1, "flags": {"schedules_method": "dualpipev"}}, 1, ""),
    ],
    ids=range(6),
)
def test_rank_files_load_on_another_layout_and_carry_the_progress(source, tmp_path, cut, ranks, layout):
    write_rank_files(tmp_path, source[0], **cut)
    log = pretrain_on(ranks, f"{MODEL} {layout} --load {tmp_path} --save {tmp_path} --most-recent-k 1")
    assert "at iteration 2 and sample 16 with a fresh optimizer" in log
    assert figures(log) == pytest.approx(source[1], rel=1e-4)
    assert (tmp_path / "iter_0000002").exists(), "only our own checkpoints are ever deleted"


@pytest.mark.slow
def test_experts_with_biases_load_though_megatrons_router_has_none(tmp_path):
    model = MODEL.replace("--disable-bias-linear", "")
    pretrain_on(1, f"{model} --save {tmp_path}/ours --exit-interval 2 --no-save-optim")
    tensors = dist_checkpointing.load_plain_tensors(tmp_path / "ours/iter_0000002")
    weights = {key: x for key, x in tensors.items() if re.fullmatch(r"(?!optimizer).*\.(weight|bias)", key)}
    zeros = {key: torch.zeros_like(weights.pop(key)) for key in list(weights) if key.endswith("router.bias")}
    assert zeros
    write_rank_files(tmp_path / "with", weights | zeros)
    write_rank_files(tmp_path / "without", weights, tp=2, ep=2)
    expected = figures(pretrain_on(1, f"{model} --load {tmp_path}/with"))
    assert figures(pretrain_on(2, f"{model} {EP} {FAST} --load {tmp_path}/without")) == pytest.approx(
        expected, rel=1e-4
    )


def test_rank_files_that_are_lacking_damaged_or_of_another_model_are_refused(source, tmp_path):
    write_rank_files(tmp_path, source[0], ep=2)
    flags, file = f"{MODEL} --load {tmp_path}", tmp_path / "iter_0000002/mp_rank_00_001/model_optim_rng.pt"
    assert "--num-experts is 8, but was 4" in refusal_on(1, f"{flags} --num-experts 8")
    assert "shared_experts" in refusal_on(1, flags.replace("--moe-shared-expert-intermediate-size 8", ""))
    data = bytearray(file.read_bytes())
    data[data.index(source[0]["output_layer.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert f"{file} cannot be used: it fails its checksum" in refusal_on(2, flags)
    file.unlink()
    assert "expert rank 1" in refusal_on(1, flags)


def test_maths_that_we_lack_is_refused_by_name(source, tmp_path):
    flags = dict.fromkeys(["openai_gelu", "qk_l2_norm", "apply_residual_connection_post_layernorm"], True)
    flags |= {"embedding_multiplier_scale": 12.0}
    write_rank_files(tmp_path / "on", source[0], flags=flags)
    message = refusal_on(1, f"{MODEL} --load {tmp_path}/on --finetune")
    assert all(f"--{name.replace('_', '-')}," in message for name in flags)
    write_rank_files(tmp_path / "off", source[0], flags=dict.fromkeys(flags, False))
    assert "loaded the weights" in pretrain_on(1, f"{MODEL} --load {tmp_path}/off --train-iters 0")


def test_megatrons_rope_scaling_is_llama3s(source, tmp_path):
    write_rank_files(tmp_path, source[0], flags={"use_rope_scaling": True, "rope_scaling_factor": 32.0})
    flags = f"{MODEL} --load {tmp_path} --train-iters 0"
    assert "--rope-scaling-type is not given, but was llama3" in refusal_on(1, flags)
    assert "is 8.0, but was 32.0" in refusal_on(1, f"{flags} --rope-scaling-type llama3")
    assert "loaded the weights" in pretrain_on(1, f"{flags} --rope-scaling-type llama3 --rope-scaling-factor 32")


def test_a_run_without_steps_saves_what_it_loaded_as_convert_advises(source, tmp_path):
    write_rank_files(tmp_path / "theirs", source[0])
    with pytest.raises(CheckpointError, match="--train-iters 0 --load"):
        StoredModel(tmp_path / "theirs/iter_0000002")
    flags = f"{MODEL} --load {tmp_path}/theirs --save {tmp_path}/ours"
    pretrain_on(2, f"{flags} --train-iters 0 --use-distributed-optimizer")
    stored = StoredModel(tmp_path / "ours/iter_0000002")
    torch.testing.assert_close({key: stored.read(key) for key in stored.weights}, source[0], rtol=0, atol=0)
    assert "saved the checkpoint" not in pretrain_on(1, f"{flags} --train-iters 0")
    assert figures(pretrain_on(1, flags)) == pytest.approx(source[1], rel=1e-4)


def test_no_load_optim_leaves_out_megatrons_schedule(source, tmp_path):
    write_rank_files(tmp_path, source[0])
    log = pretrain_on(1, f"{MODEL} --load {tmp_path} --no-load-optim --train-iters 3")
    assert "schedule starts again" in log and figures(log)[3, "learning rate"] == 1e-2


def test_no_code_runs_from_a_rank_file(source, tmp_path):
    write_rank_files(tmp_path, source[0], optimizer=Touches(tmp_path / "touched"))
    assert "not plain data" in refusal_on(1, f"{MODEL} --load {tmp_path}")
    assert not (tmp_path / "touched").exists()


def test_training_starts_from_the_checkpoint_that_megatron_wrote(reference_dir, tmp_path):
    flags = MOE.replace("--qk-layernorm", "") + " --vocab-size 127 --moe-shared-expert-intermediate-size 16"
    recorded = reference_dir / "checkpoint"
    log = pretrain_on(2, f"{flags} {EP} --load {recorded}/iter_0000001 --lr 0 --train-iters 2 --save {tmp_path}")
    assert list(logged_steps(log)) == [2] and "fresh optimizer" in log
    ours = dist_checkpointing.load_plain_tensors(tmp_path / "iter_0000002")
    expected = {k[6:]: v for k, v in load_file(recorded / "checkpoint_moe.safetensors").items() if k[:6] == "state/"}
    for key, value in expected.items():
        expert = re.fullmatch(r"(.*)\.local_experts\.(\d)\.(.*)", key)
        assert torch.equal(ours[f"{expert[1]}.experts.{expert[3]}"][int(expert[2])] if expert else ours[key], value)


@pytest.mark.parametrize("format_is_enum", [False, True])
def test_rank_files_of_an_npu_load_without_torch_npu(source, tmp_path, format_is_enum):
    with saving_as_on_an_npu(format_is_enum):
        write_rank_files(tmp_path, source[0], tp=2, style="grouped")
    assert b"_rebuild_npu_tensor" in next(tmp_path.rglob("*.pt")).read_bytes()
    assert figures(pretrain_on(1, f"{MODEL} --load {tmp_path}")) == pytest.approx(source[1], rel=1e-4)


def test_so_do_our_own_small_files_and_a_hugging_face_pickle(tmp_path):
    view = torch.arange(12, dtype=torch.bfloat16).view(3, 4)[1:].T
    with saving_as_on_an_npu(format_is_enum=True):
        torch.save({"view": view}, tmp_path / "pytorch_model.bin")
        dist_checkpointing.save({"view": view}, tmp_path / "ours")
    assert b"_rebuild_npu_tensor" in (tmp_path / "ours/common.pt").read_bytes()
    assert torch.equal(WeightFiles(tmp_path).read("view", (slice(None),)), view)
    assert torch.equal(dist_checkpointing.load_common_state_dict(tmp_path / "ours")["view"], view)
