"""Resuming LoRA runs, their bases, and MindSpeed-LLM's adapters."""

import argparse
import re
import shutil

import pytest
import torch

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing.directory import RANK_FILE
from megatron_npu.errors import CheckpointError
from megatron_npu.training.arguments import parse_args
from megatron_npu.training.hugging_face.lora.sources import open_adapters
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.training.checkpointing.runs import metrics
from tests.training.checkpointing.test_upstream import MODEL, write_rank_files
from tests.training.commands import EP, FAST, TP, figures, logged_steps, pretrain_on, refusal_on
from tests.training.health.test_spikes import run_with_spikes
from tests.training.hugging_face.models import convert, refusal, tensors_in
from tests.training.lora.runs import LORA, PP, RUN

TUNE = f"{MODEL} {LORA} --train-iters 3 --finetune --adam-eps 1e-3 --lr 0.1"


def weights_of(folder):
    tensors = dist_checkpointing.load_plain_tensors(folder)
    return {key: x for key, x in tensors.items() if isinstance(x, torch.Tensor) and not key.startswith("optimizer")}


def first_loss(log):
    return logged_steps(log)[1]["lm loss"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """One model as our checkpoint and as Megatron's, another model as each, and an unbroken LoRA run on the first."""
    root = tmp_path_factory.mktemp("bases")
    for name, seed in (("", 1), ("other_", 2)):
        pretrain_on(1, f"{MODEL} --save {root}/{name}ours --train-iters 1 --seed {seed} --init-method-std 0.2")
        write_rank_files(root / f"{name}theirs", weights_of(root / f"{name}ours/iter_0000001"), tp=2, style="grouped")
    return root, pretrain_on(1, f"{TUNE} --load {root}/ours --save {root}/whole --save-interval 2")


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("theirs", f"{TP} {FAST}", f"{EP} --use-distributed-optimizer"),
        pytest.param("ours", EP, TP, marks=pytest.mark.slow),
    ],
)
def test_adapters_alone_resume_on_another_layout_and_only_over_their_base(kind, first, second, bases, tmp_path):
    (root, unbroken), run = bases, tmp_path / "run"
    flags, base = f"{TUNE} --save {run} --lora-ckpt-filter", shutil.copytree(bases[0] / kind, tmp_path / "base")
    pretrain_on(2, f"{flags} --load {base} {first} --exit-interval 1")
    assert all(".lora." in key for key in dist_checkpointing.load_tensors_metadata(run / "iter_0000001"))
    assert "trained on other weights" in refusal_on(2, f"{flags} --load {root}/other_{kind}")
    moved = base.rename(tmp_path / "moved")
    assert "name its folder with --lora-base" in refusal_on(2, f"{flags} --load {base}")
    log = pretrain_on(2, f"{flags} --load {moved} {second} --exit-interval 2") + pretrain_on(1, flags)
    assert figures(log) == pytest.approx(figures(unbroken, after=1), rel=1e-4)

    found, expected = StoredModel(run / "iter_0000003"), StoredModel(root / "whole/iter_0000003")
    assert found.weights.keys() == expected.weights.keys()
    for key in expected.weights:
        torch.testing.assert_close(found.read(key), expected.read(key), rtol=1e-3, atol=1e-4)


def test_a_moved_hugging_face_base_is_named_again_to_tune_on_and_to_export(saved, tmp_path):
    base, flags = shutil.copytree(saved("qwen2"), tmp_path / "base"), f"{RUN} {LORA} --lora-ckpt-filter --train-iters 1"
    pretrain_on(2, f"{flags} {PP} --load {base} --save {tmp_path}/run")
    expected = tensors_in(convert(tmp_path / "run", tmp_path / "before", "hf"))
    moved, words = base.rename(tmp_path / "moved"), ["convert", "--load-dir", tmp_path / "run", "--to", "hf"]
    assert "name its folder with --lora-base" in refusal(*words, "--save-dir", tmp_path / "x")
    assert "other weights" in refusal(*words, "--save-dir", tmp_path / "x", "--lora-base", tmp_path / "before")
    found = tensors_in(convert(tmp_path / "run", tmp_path / "after", "hf", "--lora-base", moved))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    onwards = f"{flags} --load {tmp_path}/run --finetune --save {tmp_path}/next --lora-r 6 --lora-alpha 1"
    log = pretrain_on(1, f"{onwards} --lora-base {moved}")
    assert first_loss(log) == pytest.approx(first_loss(pretrain_on(1, f"{flags} --load {tmp_path}/before")), rel=1e-5)
    assert list(logged_steps(pretrain_on(1, f"{onwards} --train-iters 2"))) == [2]


def _harm_at_step_13(run):
    if run.progress.iteration == 13 and not run.spikes.rollbacks:
        for param in filter(lambda each: each.requires_grad, run.model[0].parameters()):
            param.data.mul_(30)
        run.optimizer.reload_model_params()


@pytest.mark.long
def test_a_resumed_run_of_adapters_alone_is_rolled_back_over_its_base(bases, tmp_path):
    flags = f"{TUNE} {EP} --lora-ckpt-filter --load {bases[0]}/ours --train-iters 16 --lr 1e-2 --save {tmp_path}"
    guarded = f"{flags}/guarded --on-spike rollback --spike-patience 2 --save-interval 11"
    pretrain_on(2, f"{guarded} --exit-interval 11")
    log, error = run_with_spikes(guarded, [14, 15], _harm_at_step_13)
    assert error is None and "back at iteration 11" in log and log.count("loaded the base") == 1
    assert all(".lora." in key for key in dist_checkpointing.load_tensors_metadata(tmp_path / "guarded/iter_0000011"))
    pretrain_on(2, f"{flags}/listed --iterations-to-skip 13 14 15")
    found = [entry for entry in metrics(tmp_path / "guarded/metrics.jsonl") if "event" not in entry]
    assert found == metrics(tmp_path / "listed/metrics.jsonl")


def test_a_whole_checkpoint_becomes_the_base_once_the_model_no_longer_fits_its_own(saved, tmp_path):
    flags = f"{RUN} {LORA} --train-iters 1 --finetune"
    pretrain_on(1, f"{flags} --load {saved('qwen2')} --save {tmp_path}/first")
    flags += f" --load {tmp_path}/first --save {tmp_path}/second --lora-ckpt-filter --rotary-base 500"
    pretrain_on(1, flags)
    assert f"base of the adapters from {tmp_path}/first/iter_0000001" in pretrain_on(1, f"{flags} --train-iters 2")


def test_a_resumed_run_keeps_its_settings_and_a_new_one_without_lora_merges(bases, tmp_path):
    (root, unbroken), run = bases, shutil.copytree(bases[0] / "whole", tmp_path / "run")
    for change in ("--lora-r 8", "--lora-alpha 3", "--lora-target-modules linear_qkv"):
        assert f"{change.replace(' ', ' is ', 1)}" in refusal_on(1, f"{TUNE} --save {run} {change}")
    assert "--lora-target-modules is not given, but was" in refusal_on(1, f"{MODEL} --save {run}")
    assert "but was not given" in refusal_on(1, f"{TUNE} --save {shutil.copytree(root / 'ours', tmp_path / 'plain')}")
    log = pretrain_on(2, f"{MODEL} {TP} --load {run} --ckpt-step 2 --train-iters 3")
    assert "merged the adapters" in log and "no optimizer state for these weights" in log
    assert logged_steps(log)[3]["lm loss"] == pytest.approx(logged_steps(unbroken)[3]["lm loss"], rel=1e-5)


def test_flags_that_cannot_do_their_job_say_so(tmp_path):
    log = pretrain_on(1, f"{MODEL} {LORA} --lora-ckpt-filter --train-iters 1 --save {tmp_path}")
    assert "checkpoints hold all weights" in log and "output_layer.weight" in weights_of(tmp_path / "iter_0000001")
    assert "all weights are trained in spite of --lora-r" in pretrain_on(1, f"{MODEL} --lora-r 2 --train-iters 0")
    assert "give the base as --load" in refusal_on(1, f"{MODEL} {LORA} --lora-load {tmp_path}")


def with_random_adapters(model, adapted, merged, tensor_rank):
    """One rank's state as MindSpeed-LLM saves it. As there, the whole factors of grouped experts differ by TP rank."""
    for name, weight in model.items():
        generator = torch.Generator().manual_seed(sum(name.encode()))

        def draw(*shape, is_own, generator=generator):
            return 0.2 * torch.randn(2, *shape, generator=generator)[tensor_rank * is_own]

        if match := re.search(r"experts\.weight([12])$", name):
            matrices = weight.view(4, 32, -1) if match[1] == "1" else weight.view(4, -1, 32)
            a, b = draw(4, matrices.shape[1], 2, is_own=True), draw(4, 2, matrices.shape[2], is_own=True)
            adapted |= {
                name: weight,
                f"{name}_lora_a": a.reshape(matrices.shape[1], -1),
                f"{name}_lora_b": b.view(2, -1),
            }
            merged[name] = weight + 1.5 * (a @ b).view(weight.shape)
        elif match := re.fullmatch(r"(.*linear_(qkv|fc1|proj|fc2))\.(weight|bias)", name):
            adapted[f"{match[1]}.base_layer.{match[3]}"], merged[name] = weight, weight
            if match[3] == "weight":
                is_column = match[2] in ("qkv", "fc1")
                a, b = draw(2, weight.shape[1], is_own=not is_column), draw(len(weight), 2, is_own=is_column)
                adapted |= {f"{match[1]}.lora_A.default.weight": a, f"{match[1]}.lora_B.default.weight": b}
                merged[name] = weight + 1.5 * b @ a
        else:
            adapted[name] = merged[name] = weight


def test_the_adapters_of_mindspeed_llm_are_loaded_or_merged_shard_by_shard(bases, tmp_path):
    base = bases[0] / "theirs"
    for rank, file in enumerate(sorted(base.glob("*/*/*.pt"))):
        state, adapted, merged = torch.load(file, weights_only=False), {}, {}
        with_random_adapters(state["model"], adapted, merged, rank)
        vars(state["args"]).update(lora_r=2, lora_alpha=3)
        filtered = {name: x for name, x in adapted.items() if "lora" in name}
        for name, model in {"whole": adapted, "filtered": filtered, "merged": merged}.items():
            shutil.copytree(base, tmp_path / name) if rank == 0 else None
            torch.save(state | {"model": model}, tmp_path / name / file.relative_to(base))
    step = f"{MODEL} --finetune --train-iters 1"
    expected = first_loss(pretrain_on(1, f"{step} --load {tmp_path}/merged"))
    assert expected != pytest.approx(first_loss(bases[1]), rel=1e-3)
    for flags in (f"{LORA} {EP} --load {base} --lora-load {tmp_path}/filtered", f"{TP} --load {tmp_path}/whole"):
        assert first_loss(pretrain_on(2, f"{step} {flags}")) == pytest.approx(expected, rel=1e-5)
    log = pretrain_on(1, f"{step} {LORA} --load {tmp_path}/whole")
    assert first_loss(log) == pytest.approx(expected, rel=1e-5) and "widened" not in log
    assert "give it as --lora-load" in refusal_on(1, f"{step} --load {tmp_path}/filtered")
    request = dist_checkpointing.load_tensors_metadata(base / "iter_0000002")
    with pytest.raises(CheckpointError, match=r"lora\.b.*which no rank asked for"):
        dist_checkpointing.load(request, tmp_path / "whole/iter_0000002", strict="raise_all")


def test_its_fused_latent_projection_and_its_sequential_experts_are_taken_apart(tmp_path):
    latent = {"multi_latent_attention": True, "q_lora_rank": 5, "kv_lora_rank": 2, "qk_pos_emb_head_dim": 1}
    args = argparse.Namespace(**latent, tensor_model_parallel_size=2, num_experts=2, swiglu=True, lora_alpha=6)
    generator, layer = torch.Generator().manual_seed(0), "decoder.layers.0."
    a, b = torch.randn(3, 7, generator=generator), torch.randn(8, 3, generator=generator)
    for rank in range(2):
        shares = {"self_attention.linear_qkv": b.chunk(2)[rank]}
        shares["mlp.experts.local_experts.1.linear_fc1"] = b.view(2, 2, 2, 3)[:, rank].flatten(0, 1)
        model = {f"{layer}{name}.lora_B.default.weight": share.clone() for name, share in shares.items()}
        model |= {f"{layer}{name}.lora_A.default.weight": a for name in shares}
        (folder := tmp_path / f"mp_rank_0{rank}").mkdir()
        torch.save({"args": args, "model": model}, folder / RANK_FILE)
    adapters, _ = open_adapters(str(tmp_path), parse_args(argv=MODEL.split()))
    found = {name.removeprefix(layer): read().add_to_(torch.zeros(read().shape)) for name, read in adapters.items()}
    update = 2 * b @ a
    expected = {"self_attention.linear_q_down_proj": update[:5], "self_attention.linear_kv_down_proj": update[5:]}
    torch.testing.assert_close(found, expected | {"mlp.experts.experts.linear_fc1": torch.stack([0 * update, update])})
