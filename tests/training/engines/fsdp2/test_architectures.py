"""Every causal language model of transformers trains from its weights, resumes and exports whole, or is refused."""

import contextlib
import copy
import random

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron_npu.core.fsdp2 import ParallelEngine, PlanError
from megatron_npu.errors import UserError
from megatron_npu.training.hugging_face import read_assets
from tests.core.fsdp2.engine_cases import assert_close, engine_config
from tests.launcher import run_on_ranks
from tests.training.commands import logged_steps
from tests.training.engines.fsdp2.architectures import causal_model_types, toy_model
from tests.training.engines.fsdp2.commands import fsdp2_on
from tests.training.hugging_face.models import VOCABULARY, tensors_in

transformers = pytest.importorskip("transformers")
TOKENS = torch.randint(5, VOCABULARY, (49,), generator=torch.Generator().manual_seed(0))
SAMPLES = TOKENS.unfold(0, 25, 24).contiguous()
ONE_STEP = "--training.max_steps 1 --training.disable_shuffling --model.init_model_with_meta_device"
# Files with a prefix and a vision tower, renamed, and fused; and a model that would make a cache unasked,
# with an infinity in its config.
MUST_TRAIN = ["qwen3_5_moe", "gpt_neox", "hrm_text", "granitemoehybrid"]


def sweep(always, drawn=0):
    types = causal_model_types()
    sample = {*always, *random.Random(0).sample(types, drawn)}
    return [pytest.param(each, marks=() if each in sample else pytest.mark.slow) for each in types]


def write_corpus(root):
    builder = IndexedDatasetBuilder(f"{root}/corpus.bin")
    builder.add_document(TOKENS, [len(TOKENS)])
    builder.finalize(f"{root}/corpus.idx")
    return root / "corpus"


@pytest.mark.parametrize("model_type", sweep([*MUST_TRAIN, "reformer"], drawn=2))
def test_the_first_loss_is_that_of_from_pretrained_and_the_export_is_whole(model_type, tmp_path):
    folder, export = tmp_path / "model", tmp_path / "out/huggingface"
    try:
        whole = toy_model(model_type)
        whole.save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        logits = model(input_ids=SAMPLES[:, :-1].contiguous(), use_cache=False).logits
    except Exception as error:
        assert model_type not in MUST_TRAIN, error
        pytest.skip(f"transformers does not run it at toy size: {error!r:.200}")
    corpus, flags = write_corpus(tmp_path), f"{ONE_STEP} --training.lr 0"  # so every tensor must come back as it was
    ranks = 2 if model_type in MUST_TRAIN else 1
    flags += f" --parallel.fsdp_size {ranks} --training.per_device_train_batch_size {len(SAMPLES) // ranks}"
    try:
        log = fsdp2_on(ranks, folder, corpus, export.parent, f"{flags} --training.save_hf_weights false")
    except UserError as error:
        assert model_type not in MUST_TRAIN and type(model).__name__ in str(error), error
        pytest.xfail(f"refused: {error}")
    expected = F.cross_entropy(logits.flatten(0, 1), SAMPLES[:, 1:].flatten()).item()
    assert logged_steps(log)[1]["lm loss"] == pytest.approx(expected, rel=1e-5)
    assert "resumed from" in fsdp2_on(ranks, folder, corpus, export.parent, flags)
    torch.testing.assert_close(tensors_in(export), tensors_in(folder), rtol=0, atol=0)
    assert not type(whole).from_pretrained(export, output_loading_info=True)[1]["missing_keys"]
    assert read_assets(export).keys() == read_assets(folder).keys()


def _split(model_type):
    """The layouts that are not refused. Each must give the serial loss and gradients."""
    batch, trained = {"input_ids": SAMPLES[:1, :12], "labels": SAMPLES[:1, :12], "use_cache": False}, []
    try:
        serial = toy_model(model_type)
        models = {layout: copy.deepcopy(serial) for layout in ("tp", "cp")}
        (expected := serial(**batch).loss).backward()
    except Exception:
        return None
    gradients = {name: each.grad for name, each in serial.named_parameters() if each.grad is not None}
    for layout, model in models.items():
        with contextlib.suppress(PlanError):
            (loss := ParallelEngine(engine_config(**{layout: 2}), model)(**batch).loss).backward()
            assert_close(loss, expected, f"the loss under {layout}")
            found = [model.get_parameter(name).grad.full_tensor().flatten() for name in gradients]
            serial_ones = [each.flatten() for each in gradients.values()]
            assert_close(torch.cat(found), torch.cat(serial_ones), f"the gradients under {layout}", 1e-3)
            trained.append(layout)
    return trained


TRAINS_UNDER = {"stablelm": ["tp"], "doge": ["tp"], "roberta": [], "gemma3n_text": ["tp", "cp"]}


@pytest.mark.parametrize("model_type", sweep(TRAINS_UNDER))
def test_tensor_and_context_parallelism_give_the_serial_result_or_are_refused(model_type, record_property):
    trained = run_on_ranks(2, _split, model_type)[0]
    record_property("trains under", trained)
    assert trained == TRAINS_UNDER.get(model_type, trained)
    if trained is None:
        pytest.skip("transformers does not run it at toy size")
