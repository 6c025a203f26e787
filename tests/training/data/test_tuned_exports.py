"""What `fsdp2` makes of chats, and the template and end token that the exports of both engines carry."""

import hashlib
import json
import shlex
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from megatron_npu.training.data.file_source import find_source
from megatron_npu.training.data.record_samples import RecordSamples
from megatron_npu.training.flags.config_file import read_settings
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.tasks.file_task import FileTask
from tests.launcher import run_on_ranks
from tests.training.commands import logged_steps
from tests.training.data.chats import OWN, letter_tokenizer, saved_tokenizer, text_of, turns, write_lines
from tests.training.engines.fsdp2.commands import BASE, _train, fsdp2_on, write_model

transformers = pytest.importorskip("transformers")


def file_task(tmp_path, records, flags="", **options):
    data = write_lines(tmp_path / "a.jsonl", records)
    keys = f"--model.model_name_or_path m --data.dataset {data} --training.output_dir {tmp_path} {flags}"
    settings, model = read_settings(shlex.split(keys)), SimpleNamespace(vocab_size=200)
    return FileTask(settings, find_source(settings), saved_tokenizer(tmp_path / "m"), model, 1, **options)


def shown(task, sample):
    return text_of(task.tokenizer.tokenizer, sample["tokens"], sample["loss_mask"].roll(1))


def test_a_run_of_the_first_release_resumes_on_the_examples_that_it_had(tmp_path):
    """There, the line break after an answer's end token took loss."""
    task = file_task(tmp_path, [{"messages": turns("Q", each)} for each in "ABC"], "--training.disable_shuffling")
    digest = hashlib.sha256(b"None 3")
    for answer in "ABC":
        ids = np.array(task.tokenizer.tokenize(f"<user>Q<end>\n<assistant>{answer}<end>\n"), "<i4")
        digest.update(ids.tobytes() + (np.arange(8) > 4).tobytes())
    position = {"records": digest.hexdigest()[:32], "epoch": 0, "index": 2}
    samples = task.datasets([None, 0, 0])[0]
    assert shown(task, samples[2]) == "<user>Q<end>\n<assistant>¦C<end>¦\n"
    task.resumed_position = position
    samples = task.datasets([None, 0, 0])[0]
    assert not samples.resume(position, 2, 9)
    assert shown(task, samples[2]) == "<user>Q<end>\n<assistant>¦C<end>\n¦"
    assert samples.position(2) == position
    task.resumed_position = position | {"records": "other"}
    samples = task.datasets([None, 0, 0])[0]
    assert "afresh" in samples.resume(task.resumed_position, 2, 9)[0]
    assert shown(task, samples[2]) == "<user>Q<end>\n<assistant>¦A<end>¦\n"


def _as_first_release(keys):
    position = RecordSamples.position

    def without_encoder(*arguments):
        return {key: value for key, value in position(*arguments).items() if key != "encoder"}

    with mock.patch.object(RecordSamples, "position", without_encoder):
        assert isinstance(_train(keys), str)


def test_such_a_run_keeps_its_length_and_the_records_that_a_new_one_skips_or_refuses(tmp_path):
    """The first release read no weights, and did not notice a tool call that the template leaves out."""
    folder = write_model(tmp_path / "model", "llama")
    call = {"role": "assistant", "content": "w2", "tool_calls": [{"name": "f"}]}
    plain = [{"messages": turns("w1", "w2")}] * 8
    data, out = write_lines(tmp_path / "a.jsonl", plain), tmp_path / "out"
    flags = "--training.max_steps -1 --training.save_hf_weights false --training.num_train_epochs"
    paths = f"--model.model_name_or_path {folder} --data.dataset {data} --training.output_dir {out}"
    run_on_ranks(1, _as_first_release, f"{BASE} {paths} {flags} 1")
    write_lines(data, [*(each | {"weight": 0} for each in plain[1:]), {"messages": [*turns("w1"), call]}])
    assert list(logged_steps(fsdp2_on(1, folder, data, out, f"{flags} 2"))) == [5, 6, 7, 8]


def test_fsdp2_gives_pairs(tmp_path, capsys):
    records = [{"prompt": "Q", "chosen": each, "rejected": "no"} for each in "abc"]
    records.insert(1, records[0] | {"prompt": "Q" * 40})
    task = file_task(tmp_path, records, "--data.template cpm --data.cutoff_len 30", pairs=True)
    samples = task.datasets([None, 0, 0])[0]
    assert "4 records, 1 skipped" in capsys.readouterr().out
    assert sorted(samples.index_of(number) for number in range(6)) == [0, 0, 1, 1, 2, 2]
    for index, pair in [*enumerate(samples.distinct()), *((samples.index_of(n), samples[n]) for n in range(6))]:
        expected = [f"<s><用户>Q<AI>¦{answer}</s>¦" for answer in ("abc"[index], "no")]
        assert [shown(task, pair[side]) for side in ("chosen", "rejected")] == expected


def test_the_prompt_of_a_pair_may_be_the_only_column_with_another_name(tmp_path):
    dataset = json.dumps({"file_name": str(tmp_path / "a.jsonl"), "columns": {"prompt": "question"}})
    flags = f"--training.stage dpo --data.dataset {shlex.quote(dataset)}"
    task = file_task(tmp_path, [{"question": "Q", "chosen": "a", "rejected": "b"}], flags, pairs=True)
    assert shown(task, task.datasets([None, 0, 0])[0][0]["rejected"]) == "<user>Q<end>\n<assistant>¦b<end>¦\n"


def test_the_export_of_fsdp2_answers_and_stops(tmp_path):
    folder = write_model(tmp_path / "model", "llama", vocab_size=128, tie_word_embeddings=False)
    letter_tokenizer(None).save_pretrained(folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    data = write_lines(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "ab"}] * 2)
    flags = "--data.template qwen3 --data.cutoff_len 32 --training.max_steps 20"
    assert "[[ab<|im_end|>\\n]]" in fsdp2_on(1, folder, data, tmp_path / "out", flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export := tmp_path / "out/huggingface")
    prompt = tokenizer.apply_chat_template(turns("Q"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = transformers.AutoModelForCausalLM.from_pretrained(export).generate(prompt, max_new_tokens=6)
    assert tokenizer.decode(answer[0, prompt.shape[1] :]) == "ab<|im_end|>"
    assert tokenizer.eos_token == "<|im_end|>"


@pytest.mark.parametrize(
    ("name", "end", "prompt"),
    [
        (None, "<end>", "<user>Q<end>\n<assistant>"),
        ("deepseek2", "</s>", "<s>User: Q\n\nAssistant:"),
        ("empty", "</s>", "Q"),
        ("one that we lack", "</s>", "<user>Q<end>\n<assistant>"),
    ],
)
def test_the_files_in_a_checkpoint_of_the_megatron_engine(tmp_path, name, end, prompt):
    tokenizer = saved_tokenizer(tmp_path / "tokenizer")
    paths = {"tokenizer_model": str(tmp_path / "tokenizer"), "tokenizer_name_or_path": None}
    args = SimpleNamespace(tokenizer_type="HuggingFaceTokenizer", mock_data=False, enable_thinking="none", **paths)
    args.prompt_type, files = name, {"config.json": b'{"model_type": "llama", "eos_token_id": 1}'}
    untuned = assets.with_tokenizer_of(files, args, tokenizer)
    assert untuned["config.json"] == files["config.json"] and untuned["chat_template.jinja"] == OWN.encode()
    args.stage = "sft"
    assert (
        assets.with_tokenizer_of(files, SimpleNamespace(**vars(args), replaced_options={"stage": None}), tokenizer)
        == untuned
    )
    tuned = assets.with_tokenizer_of(files, args, tokenizer)
    assert assets.with_tokenizer_of(tuned, args, tokenizer) == tuned
    assets.write_assets(tuned, tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported.apply_chat_template(turns("Q"), add_generation_prompt=True, tokenize=False) == prompt
    stops = assets.end_tokens(json.loads(tuned.get("generation_config.json", tuned["config.json"])))
    assert exported.convert_ids_to_tokens(stops) == list(dict.fromkeys([end, "</s>"]))
