"""Each family against its own model in transformers: logits, text, loss, gradients, exports and adapters."""

import copy
import functools
import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron_npu.core.models.mlps import MoE
from megatron_npu.tools.convert import find_checkpoint
from megatron_npu.tools.generate import load_folder, load_stored
from megatron_npu.training.hugging_face.config import ModelConfig, config_for
from megatron_npu.training.hugging_face.loading import FolderWeights
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.models import assert_close
from tests.training.commands import EP, TP, pretrain_on, refusal_on
from tests.training.hugging_face.families.case import END
from tests.training.hugging_face.models import TOKENS, VOCABULARY, command, convert, flags_for, tensors_in
from tests.training.lora.runs import RUN, assert_near
from tests.training.lora.test_exports import logits_of
from tests.training.tasks.comparison import CP, ONE_STEP, PER_TOKEN, PP, assert_gradients_equal, mean_loss, step_on
from tests.training.tasks.records import Rows, random_records

FILES = sorted(Path(__file__).parent.glob("*_case.py"))
CASES = {case.name: case for path in FILES for case in importlib.import_module(f"{__package__}.{path.stem}").CASES}
RECORDS = random_records([(5, 2), (11, 7), (3, 1), (6, 3), (2, 1), (19, 9), (7, 0), (4, 3)], VOCABULARY)
ROWS = {
    "packed": [RECORDS[:3], RECORDS[3:5], RECORDS[5:6], RECORDS[6:]],
    "singly": [[record] for record in RECORDS],
}
LAYOUTS = {"tp": TP, "ep": EP, "pp": PP, "cp": CP}
STEP = f"--seq-length 24 --micro-batch-size 2 {PER_TOKEN} --moe-token-dispatcher-type alltoall"
slow = pytest.mark.slow


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[slow] * case.is_slow) for name, case in CASES.items()]
)
def family(request, tmp_path_factory):
    return _family(CASES[request.param], tmp_path_factory.mktemp(request.param))


def _family(case, root):
    """A case's random model and its folder. `expected` gives its loss on RECORDS, and the gradients by our names."""
    (model := case.random_model()).save_pretrained(folder := root / "model")

    @functools.cache
    def expected():
        # The gradients are saved as if they were weights, since a model's names in memory are not those of its files.
        twin = copy.deepcopy(model)
        loss, params = mean_loss(twin, RECORDS), list(twin.parameters())
        for param, gradient in zip(params, torch.autograd.grad(loss, params, materialize_grads=True), strict=True):
            param.data = gradient.contiguous()
        twin.save_pretrained(root / "gradients")
        files = FolderWeights(root / "gradients", flags_for(folder))
        return loss.detach(), {key: files.read(key, torch.float32) for key in files.links}

    has_experts = any(isinstance(layer.mlp, MoE) for layer in ModelConfig.of_folder(folder).architecture.layers)
    return SimpleNamespace(case=case, model=model, folder=folder, expected=expected, has_experts=has_experts)


@torch.no_grad()
def test_the_logits_and_the_greedy_text(family):
    assert_near(load_folder(flags_for(family.folder))(TOKENS, None, None), family.model(TOKENS).logits, "logits")
    tokens = [5, 9, 3]
    while len(tokens) < 13 and (new := family.model(torch.tensor([tokens])).logits[0, -1].argmax().item()) != END:
        tokens.append(new)
    flags = "--greedy", "--max-new-tokens", 10, "--tokenizer-type", "NullTokenizer", "--vocab-size", END
    text = command("generate", "--load", family.folder, "--prompt", "5 9 3", *flags)
    assert len(tokens) > 5 and list(map(int, text.split())) == tokens


def test_the_round_trip_is_bit_identical_and_the_flags_alone_give_the_family(family, tmp_path):
    back = convert(convert(family.folder, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), tensors_in(family.folder), rtol=0, atol=0)
    assert (back / "config.json").read_bytes() == (family.folder / "config.json").read_bytes()

    described = config_for(flags_for(family.folder))
    if family.case.described_as:
        assert described.family.model_type == family.case.described_as
    elif not family.case.reference:  # a family that transformers can read comes first
        assert described.family.model_type == family.case.model_type
        (back / "config.json").write_text(json.dumps(described.config))
        assert_near(_reopened(family, back)(TOKENS).logits, family.model(TOKENS).logits, "logits")


def _reopened(family, folder):
    model, report = type(family.model).from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values()), report
    return model


def _check_step(family, ranks, flags, rows):
    flags = f"--load {family.folder} {STEP} --global-batch-size {len(ROWS[rows])} {flags} {family.case.flags}"
    step, (loss, gradients) = step_on(ranks, flags, Rows(ROWS[rows])), family.expected()
    assert_close(torch.tensor(step.losses["lm loss"]), loss, "the logged loss")
    is_frozen = {key: key not in step.gradients and not each.any() for key, each in gradients.items()}
    trained = {key: each for key, each in gradients.items() if not (key in step.buffers or is_frozen[key])}
    assert_gradients_equal(step.gradients, trained)


def test_packed_fine_tuning_on_one_rank(family):
    _check_step(family, 1, "", "packed")


def test_packed_fine_tuning_on_a_combined_layout(family):
    first, second = [name for name in ("tp", "pp", "cp") if name not in family.case.refused][:2]
    experts = f"{EP} --expert-tensor-parallel-size 1 --moe-grouped-gemm" * family.has_experts
    _check_step(family, 4, f"{LAYOUTS[first]} {LAYOUTS[second]} {experts}", "packed")


@slow
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_agrees_or_is_refused(family, layout, rows):
    if layout in family.case.refused:
        flags = f"{ONE_STEP} --load {family.folder} {STEP} {LAYOUTS[layout]} {family.case.flags}"
        assert family.case.refused[layout] in refusal_on(2, flags)
    else:  # without experts, the two ranks are data-parallel
        _check_step(family, 2, LAYOUTS[layout] if layout != "ep" or family.has_experts else "", rows)


@slow
def test_adapters_reach_a_merged_model_and_peft(family, tmp_path):
    _check_adapters(family, tmp_path)


def test_adapters_reach_peft_as_stacks_where_it_does_not_translate_names(tmp_path):
    _check_adapters(_family(CASES["hy_v3"], tmp_path), tmp_path)


def _check_adapters(family, tmp_path):
    flags = f"{RUN} --load {family.folder} --lora-target-modules {family.case.lora} --lora-r 4 --lora-alpha 6"
    flags += f" {family.case.flags}"
    pretrain_on(1, f"{flags} --train-iters 1 --global-batch-size 1 --lr 0.1 --save {tmp_path}/run")
    merged, adapter = (convert(tmp_path / "run", tmp_path / kind, kind) for kind in ("hf", "peft"))
    with torch.no_grad():
        ours = load_stored(StoredModel(find_checkpoint(tmp_path / "run")))(TOKENS, None, None)
        assert (ours - family.model(TOKENS).logits).abs().max() > 0.1
        assert_near(logits_of(f"{flags} --lora-load {adapter}"), ours, "loaded again")
        assert_near(_reopened(family, merged)(TOKENS).logits, ours, "merged")
        model = pytest.importorskip("peft").PeftModel.from_pretrained(_reopened(family, family.folder), adapter)
        assert_near(model(TOKENS).logits, ours, "peft")
