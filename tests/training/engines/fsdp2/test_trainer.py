"""`megatron-npu fsdp2` against plain transformers, across layouts, and through checkpoints and exports."""

import json
import math
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron_npu.errors import UserError
from tests.training.commands import figures, free_port, launch, logged_steps
from tests.training.engines.fsdp2.commands import ADAM_EPSILON, fsdp2_on, word_tokenizer, write_model, write_records

transformers = pytest.importorskip("transformers")
ACCUMULATE = "--training.gradient_accumulation_steps"
META = "--model.init_model_with_meta_device"
FUSED = "--optimization.use_fused_rmsnorm --optimization.use_flash_attn"


@pytest.fixture
def data(tmp_path):
    write_records(tmp_path / "records.jsonl")
    return tmp_path / "records.jsonl"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), "llama")


def plain_fine_tuning(folder, data, steps=4, batch=8, eps=ADAM_EPSILON, **options):
    """One record at a time, with no padding."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train(), word_tokenizer()
    records = [json.loads(line) for line in data.read_text().splitlines()] * 2
    decays = {param: param.ndim > 1 and "bias" not in name for name, param in model.named_parameters()}
    groups = [{"params": [param for param in decays if decays[param] == wanted]} for wanted in (True, False)]
    groups[1]["weight_decay"] = 0
    optimizer, found = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=eps), {}
    for step in range(steps):
        losses = []
        for record in records[step * batch :][:batch]:
            prompt = tokenizer.encode(f"<user> {record['prompt']} <end> <assistant>")
            answer = tokenizer.encode(f"{record['response']} <end>", add_special_tokens=False)
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
        (loss := torch.cat(losses).mean()).backward()
        rate = 1e-6 + (1e-2 - 1e-6) * (1 + math.cos(math.pi * step / steps)) / 2
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        own = {"lm loss": loss.item(), "grad norm": norm.item(), "learning rate": rate}
        found |= {(step + 1, name): value for name, value in (own | {"consumed samples": (step + 1) * batch}).items()}
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), found


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", f"--parallel.fsdp_size 2 --parallel.tp_size 2 --parallel.ep_size 2 {ACCUMULATE} 2 {META}"),
        ("mixtral", "--parallel.fsdp_size 4 --parallel.ep_size 2 --parallel.ep_fsdp_size 2 --parallel.recompute"),
        ("llama", f"--parallel.fsdp_size 2 --parallel.cp_size 2 {ACCUMULATE} 2 {META} {FUSED}"),
        *(
            pytest.param(family, f"--parallel.fsdp_size 4 {more}", marks=pytest.mark.slow)
            for family, more in {"gpt_oss": "--parallel.ep_size 2", "glm4_moe": META, "gpt2": META}.items()
        ),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_fine_tuning_and_its_export_equal_plain_transformers(tmp_path, data, family, layout):
    folder = write_model(tmp_path / "model", family)
    expected, expected_figures = plain_fine_tuning(folder, data)
    log = fsdp2_on(4, folder, data, tmp_path / "out", f"{layout} --training.disable_shuffling")
    assert figures(log) == pytest.approx(expected_figures, rel=2e-4)

    export = tmp_path / "out/huggingface"
    found, report = transformers.AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(report.values()), report
    assert load_file(export / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    ids = transformers.AutoTokenizer.from_pretrained(export).apply_chat_template(
        [{"role": "user", "content": "w1 w2 w3"}], return_tensors="pt", return_dict=True
    )["input_ids"]
    torch.testing.assert_close(found(ids).logits, expected(ids).logits, atol=5e-3, rtol=0)


@pytest.mark.parametrize("stage", ["pt", pytest.param("sft", marks=pytest.mark.slow)])
def test_a_checkpoint_of_4_ranks_resumes_on_2_and_on_1(tmp_path, data, stage):
    folder = write_model(tmp_path / "model", "qwen3_moe", output_router_logits=True)
    flags = f"--training.stage {stage} --model.train_from_scratch --training.save_hf_weights false"
    layout = "--parallel.fsdp_size 4 --parallel.ep_size 2 --parallel.ep_fsdp_size 2 --training.save_steps 2"
    unbroken = fsdp2_on(4, folder, data, tmp_path / "4", f"{flags} {layout}")
    assert logged_steps(unbroken)[1]["load_balancing_loss"] > 1
    flags += f" --training.resume_from_checkpoint {tmp_path}/4/checkpoints/iter_0000002"
    for ranks, layout in {2: "--parallel.tp_size 2", 1: ""}.items():
        log = fsdp2_on(ranks, folder, data, tmp_path / str(ranks), f"{flags} {layout} {ACCUMULATE} 4")
        assert figures(log) == pytest.approx(figures(unbroken, after=2), rel=1e-4)


def test_a_run_goes_back_repeats_its_dropout_and_keeps_what_it_replaces(tmp_path, data):
    folder, out = write_model(tmp_path / "model", "llama", attention_dropout=0.5), tmp_path / "out"
    flags = "--training.save_steps 2 --training.per_device_train_batch_size 7 --parallel.param_dtype bf16"
    flags += " --training.max_grad_norm 0"
    first = fsdp2_on(1, folder, data, out, flags)
    again = fsdp2_on(1, folder, data, out, f"{flags} --training.resume_from_checkpoint {out}/checkpoints/iter_0000002")
    assert figures(again) == figures(first, after=2)
    assert (out / "set_aside/huggingface/config.json").is_file() and "--" not in again.replace(str(tmp_path), "")
    assert load_file(out / "huggingface/model.safetensors")["model.norm.weight"].dtype == torch.bfloat16
    assert "exported" not in fsdp2_on(1, folder, data, out, flags)
    shutil.rmtree(out / "huggingface")
    (out / "set_aside/huggingface").rename(out / "huggingface")  # as if the last run had been killed before its export
    assert "exported iteration 4" in fsdp2_on(1, folder, data, out, flags)
    write_records(data, seed=1)
    log = fsdp2_on(1, folder, data, out, f"{flags} --training.max_steps 5 --training.save_total_limit 1")
    assert "the records start afresh" in log
    assert [path.name for path in (out / "checkpoints").glob("iter_*")] == ["iter_0000005"]


def test_packed_records_do_not_see_each_other(tmp_path, data, llama):
    flags = "--training.max_steps -1 --training.num_train_epochs 1 --data.max_samples 4 --data.cutoff_len 40"
    apart = logged_steps(fsdp2_on(1, llama, data, tmp_path / "a", f"{flags} {ACCUMULATE} 2"))
    assert len(apart) == 1
    for ranks in (1, 2):
        log = fsdp2_on(ranks, llama, data, tmp_path / str(ranks), f"{flags} --data.packing --parallel.cp_size {ranks}")
        (packed,) = logged_steps(log).values()
        assert packed["consumed samples"] == 2
        assert all(packed[name] == pytest.approx(apart[1][name], rel=1e-5) for name in ("lm loss", "grad norm"))


def test_packing_is_refused_for_a_model_that_carries_one_record_into_the_next(tmp_path, data):
    with pytest.raises(UserError, match="lets packed records see each other"):
        fsdp2_on(1, write_model(tmp_path / "model", "lfm2"), data, tmp_path / "out", "--data.packing")


@pytest.mark.parametrize("drops", [False, True])
def test_epochs_and_their_learning_rate_count_samples_when_the_batch_changes(tmp_path, data, llama, drops):
    def steps(name, batch, more=""):
        flags = f"--training.per_device_train_batch_size {batch} --training.dataloader_drop_last {drops} {more}"
        flags += " --training.max_steps -1 --training.num_train_epochs 1 --training.save_hf_weights false"
        flags += f" --training.save_steps 3 --training.lr 1e-12 --data.max_samples {21 if drops else 20}"
        return list(logged_steps(fsdp2_on(1, llama, data, tmp_path / name, f"{flags} --training.min_lr 0")).values())

    size = 3 if drops else 2  # with which an epoch has 21 samples, not 20
    unbroken = steps("small", size)
    steps("large", 4)
    resumed = steps("resumed", size, f"--training.resume_from_checkpoint {tmp_path}/large/checkpoints/iter_0000003")
    for name in ("consumed samples", "learning rate", "lm loss"):
        expected = [step[name] for step in unbroken[12 // size :]]
        assert [step[name] for step in resumed] == pytest.approx(expected, rel=1e-5, abs=0)


def test_a_schedule_of_max_steps_keeps_its_place_in_steps_when_the_batch_changes(tmp_path, data, llama):
    def rates(name, flags):
        flags += " --training.warmup_ratio 0.25 --training.save_steps 2 --training.save_hf_weights false"
        return [
            step["learning rate"] for step in logged_steps(fsdp2_on(1, llama, data, tmp_path / name, flags)).values()
        ]

    unbroken, resuming = (
        rates("whole", ""),
        f"--training.resume_from_checkpoint {tmp_path}/whole/checkpoints/iter_0000002",
    )
    for batch in (1, 4):
        assert rates(str(batch), f"{resuming} --training.per_device_train_batch_size {batch}") == unbroken[2:]
    assert unbroken[2] > unbroken[3] > 0


def test_indexed_files_are_read_in_order_on_request(tmp_path, data, llama):
    flags = "--training.stage pt --training.disable_shuffling --training.lr 0 --training.min_lr 0 --data.max_samples 5"
    flags += " --training.max_steps -1 --training.num_train_epochs 2 --training.per_device_train_batch_size 1"
    from_text = fsdp2_on(1, llama, data, tmp_path / "a", flags)
    from_index = fsdp2_on(1, llama, tmp_path / "a/cache/text_text_document.bin", tmp_path / "b", flags)
    texts = [json.loads(line)["text"] for line in data.read_text().splitlines()[:5]]
    windows = torch.tensor([id for text in texts for id in word_tokenizer().encode(f"{text} <end>")]).unfold(0, 25, 24)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    expected = [model(window[None], labels=window[None]).loss.item() for window in windows]
    assert [step["lm loss"] for step in logged_steps(from_index).values()] == pytest.approx(expected * 2, rel=1e-5)
    assert figures(from_text) == figures(from_index)


@pytest.mark.parametrize("blend", ["{0} {1}", "3 {0} 1 {1}"])
def test_a_blend_resumes_beyond_its_first_epoch(tmp_path, llama, blend):
    for name, documents in {"a": 3, "b": 2}.items():
        builder = IndexedDatasetBuilder(f"{tmp_path}/{name}.bin")
        for ids in torch.randint(50, (documents, 30), generator=torch.Generator().manual_seed(documents)):
            builder.add_document(ids, [30])
        builder.finalize(f"{tmp_path}/{name}.idx")
    data, flags = blend.format(tmp_path / "a", tmp_path / "b"), "--training.save_steps 3 --training.max_steps 6"
    unbroken = fsdp2_on(1, llama, data, tmp_path / "whole", flags)
    flags += f" --training.resume_from_checkpoint {tmp_path}/whole/checkpoints/iter_0000003"
    assert figures(fsdp2_on(1, llama, data, tmp_path / "resumed", flags)) == figures(unbroken, after=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.model_name_or_path no/such/folder", "neither a folder with a config.json nor in the Hugging Face"),
        ("--data.dataset missing.jsonl", "missing.jsonl does not exist"),
        ("""--data.dataset '{"file_nam": "a"}'""", "the nearest valid one is data.dataset.file_name"),
        ("--data.template qwen3", r"ends answers with <\|im_end\|>, which the tokenizer lacks"),
        ("--data.template qwen4", "data.template is 'qwen4', which is neither one of qwen3"),
        ("--data.cutoff_len 3", "raise data.cutoff_len"),
        ("--parallel.tp_size 4", "parallel.fsdp_size x parallel.tp_size"),
        ("--training.resume_from_checkpoint nowhere", "holds no checkpoint"),
        ("--model.quant_recipe mxfp8 --model.quant_format HIF8", "'HIF8', for which no block rule"),
        ("--training.lr 1e30", "That step was not applied"),
    ],
)
def test_a_mistake_stops_every_rank_with_its_cause(tmp_path, data, llama, flags, message):
    with pytest.raises(UserError, match=message):
        fsdp2_on(2, llama, data, tmp_path / "out", flags)


def test_a_bad_record_that_one_rank_meets_stops_all(tmp_path, data, llama):
    data.write_text(data.read_text() + '{"prompt": "w1", "response": 7}\n')
    with pytest.raises(UserError, match="line 22: the assistant's part is 7, not text"):
        fsdp2_on(2, llama, data, tmp_path / "out")


@pytest.mark.slow
def test_the_example_trains_and_resumes(tmp_path):
    def example(steps):
        command = ["bash", "examples/fsdp2_moe.sh", "--training.max_steps", str(steps)]
        status, log = launch(
            command, 600, PYTHON=sys.executable, OUTPUT_DIR=str(tmp_path), MASTER_PORT=str(free_port())
        )
        assert status == 0, log
        return logged_steps(log)

    first, second = example(10), example(20)
    assert (list(first), list(second)) == ([10], [20]) and second[20]["lm loss"] < first[10]["lm loss"]


@pytest.mark.slow
def test_the_benchmark_prints_its_ratio():
    flags = "bench fsdp2 --model tiny --rounds 1 --peer-settings grouped_mm-once"
    status, output = launch([sys.executable, "-m", "megatron_npu", *flags.split()], 600)
    assert status == 0 and "speed over fully_shard" in output, output
