"""`--stage sft` from real files to the export, against transformers and peft."""

import contextlib
import io
import sys

import pytest
import torch

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron_npu.core.enums import ModelType
from megatron_npu.training import gpt, posttrain, pretrain
from tests.launcher import run_on_ranks
from tests.models import assert_close
from tests.training.commands import DENSE, launch, logged_steps, pretrain_on, refusal_on
from tests.training.data.chats import OWN, letter_tokenizer, turns, write_lines
from tests.training.data.test_chat_templates import ASK, CALLED, CHAT, EACH, TOOL_CHAT
from tests.training.data.test_tuning_data import stored
from tests.training.engines.fsdp2.commands import fsdp2_on, write_model
from tests.training.hugging_face.models import VOCABULARY, convert, reopened
from tests.training.lora.runs import LORA, assert_near
from tests.training.lora.test_gradients import peft_case, peft_gradients  # noqa: F401
from tests.training.tasks.comparison import (
    CP,
    LAYOUTS,
    PER_TOKEN,
    PP,
    VARIABLE,
    assert_gradients_equal,
    assert_step_equals,
    gradients_of,
    launch_step_on,
    mean_loss,
)
from tests.training.tasks.files import RUN, fsdp2_step_on, record_of, texts
from tests.training.tasks.records import random_records

SFT = f"{RUN} --stage sft --train-iters 1 --no-shuffle"
CASES = ("qwen3_moe", "deepseek_v3")
OLD_SCRIPT = """from pretrain_gpt import *
pretrain(train_valid_test_datasets_provider, model_provider, ModelType.encoder_or_decoder, forward_step)"""
slow = pytest.mark.slow


def write_records(path, count=4):
    write_lines(path, lines := texts(("prompt", "response"), count))
    return [record_of(*line.values()) for line in lines]


def layouts(*quick):
    """Each family on every layout. The suite runs these, and the families take turns."""
    chosen = {(CASES[number % 2], layout) for number, layout in enumerate(quick)}
    cases = [(case, layout) for case in CASES for layout in LAYOUTS]
    return pytest.mark.parametrize(
        ("case", "layout"), [pytest.param(*x, marks=[slow] * (x not in chosen)) for x in cases]
    )


@layouts("tp", "pp", "cp", "ep")
@pytest.mark.parametrize("packs", [False, True], ids=["single", "packed"])
def test_lora_on_records_equals_peft(case, layout, packs, chat_model, peft_case, tmp_path):  # noqa: F811
    (model, layers, adapters), records = peft_case(case), write_records(tmp_path / "a.jsonl")
    # The four records fill two rows.
    sizes = "--neat-pack --seq-length 32 --micro-batch-size 1 --global-batch-size 2" if packs else VARIABLE
    files = f"--load {chat_model(case)} --lora-load {adapters} --data-path {tmp_path}/a.jsonl"
    step = launch_step_on(LAYOUTS[layout][0], f"{SFT} {PER_TOKEN} {LORA} {files} {sizes} {LAYOUTS[layout][1]}")
    model.zero_grad()
    (loss := mean_loss(model, records)).backward()
    assert step.losses["lm loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = dict(peft_gradients(layers, model.config.num_key_value_heads))
    assert step.gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_near(step.gradients[name], gradient, name)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        (
            "qwen3_moe",
            "--parallel.ep_size 2 --data.packing --data.cutoff_len 32 --training.per_device_train_batch_size 1",
        ),
        ("deepseek_v3", ""),
    ],
)
def test_fsdp2_equals_transformers(case, flags, chat_model, tmp_path):
    model, records = reopened(chat_model(case)), write_records(data := tmp_path / "a.jsonl")
    logged, gradients = fsdp2_step_on(2, chat_model(case), data, f"--parallel.fsdp_size 2 {flags}")
    loss = mean_loss(model, records)
    assert logged["lm loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_equal(gradients, gradients_of(model, loss))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, "--micro-batch-size 4"), (1, "--micro-batch-size 1"), (2, ""), (4, f"{CP} {PP} --micro-batch-size 1")],
    ids=["one micro-batch", "four", "dp", "cp, pp"],
)
def test_uneven_answers_in_prepared_files(ranks, flags, chat_model, tmp_path):
    records, folder = random_records([(4, 1), (6, 2), (12, 9), (5, 0)], VOCABULARY), chat_model("qwen3_moe")
    ids, labels = ([getattr(record, name).tolist() for record in records] for name in ("ids", "labels"))
    prefix = stored(tmp_path / "a", ids, [[1] * len(row) for row in ids], labels)
    run = f"{SFT.replace('--split 100,0,0', '')} --load {folder} --train-data-path {prefix} --valid-data-path {prefix}"
    step = launch_step_on(ranks, f"{run} {flags} --eval-iters 1 {PER_TOKEN}")
    loss = mean_loss(model := reopened(folder), records)
    assert_step_equals(step, model, loss, folder)
    assert_close(torch.tensor(step.validation["lm loss"]), loss, "the validation loss")
    if "--micro-batch-size 1" in flags:
        per_batch = launch_step_on(ranks, f"{run} {flags}")
        assert_step_equals(per_batch, model, sum(mean_loss(model, [each]) for each in records) / 4, folder)


@pytest.fixture(scope="module")
def letter_model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("letters"), "llama", vocab_size=128, tie_word_embeddings=False)
    letter_tokenizer().save_pretrained(folder)
    return folder


def marked_loss(folder, examples):
    """The mean loss of the tokens between bars."""
    model, tokenizer, losses = reopened(folder), letter_tokenizer(), []
    for text in examples:
        parts = [tokenizer(part)["input_ids"] for part in text.split("¦")]
        ids = torch.tensor([token for part in parts for token in part])
        is_target = torch.tensor([number % 2 == 1 for number, part in enumerate(parts) for _ in part])
        losses.append(torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"))
        losses[-1] = losses[-1][is_target[1:]]
    return torch.cat(losses).mean().item()


MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.last }}{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
WITH_TOOLS = {"messages": [*turns(system="S"), *TOOL_CHAT]}


@pytest.mark.parametrize(
    ("layout", "template", "record", "expected"),
    [
        ("tp, cp", OWN, WITH_TOOLS, [f"<system>S<end>\n{CALLED}"]),
        ("pp", MOVES_SYSTEM, CHAT, ["[SQ]¦A</s>¦", "[Q]A</s>[SR]¦B</s>¦"]),
        (
            "cp",
            EACH + "<{{ m.role }}>{{ m.content }}" + ASK,
            CHAT,
            ["<system>S<user>Q<assistant>¦A<user>¦R<assistant>¦B<user>¦"],
        ),
        (
            "one rank",
            "{{ strftime_now('%Y') }}" + EACH + "{{ m.content }}<end>{% endfor %}",
            CHAT,
            ["2024S<end>Q<end>¦A<end>¦R<end>¦B<end>¦"],
        ),
    ],
    ids=["tool calls from parquet", "the system text moves", "the next tag ends an answer", "the date"],
)
def test_only_the_answers_and_their_end_tokens_take_loss(layout, template, record, expected, letter_model, tmp_path):
    table, parquet = pytest.importorskip("pyarrow").Table, pytest.importorskip("pyarrow.parquet")
    parquet.write_table(table.from_pylist([record]), tmp_path / "a.parquet")
    (tmp_path / "own.jinja").write_text(template)
    files = f"--load {letter_model} --data-path {tmp_path}/a.parquet --prompt-type {tmp_path}/own.jinja"
    log = pretrain_on(LAYOUTS[layout][0], f"{SFT} {files} --seq-length 64 {PER_TOKEN} {LAYOUTS[layout][1]}")
    assert logged_steps(log)[1]["lm loss"] == pytest.approx(marked_loss(letter_model, expected), rel=1e-5)


def test_a_template_that_hides_its_answers_is_refused_by_name(letter_model, tmp_path):
    (tmp_path / "odd.jinja").write_text(EACH + "{{ m.content * 2 }}{% endfor %}")
    files = f"--data-path {write_lines(tmp_path / 'a.jsonl', [CHAT])} --prompt-type {tmp_path}/odd.jinja"
    assert "odd.jinja" in refusal_on(2, f"{SFT} --load {letter_model} {files}")


def test_the_export_answers_in_its_template_and_stops(letter_model, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = write_lines(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "ab"}])
    flags = f"--load {letter_model} --data-path {data} --prompt-type qwen3 --seq-length 32 --save {tmp_path}/run"
    pretrain_on(1, f"{SFT} {flags} --train-iters 15 --global-batch-size 2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(export := convert(tmp_path / "run", tmp_path / "hf", "hf"))
    prompt = tokenizer.apply_chat_template(turns("Q"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = reopened(export).generate(prompt, max_new_tokens=6)
    assert tokenizer.decode(answer[0, prompt.shape[1] :]) == "ab<|im_end|>"


def test_another_stage_takes_only_the_weights(tmp_path):
    flags, load = f"{DENSE} --train-iters 2", ""
    for stage in ("", "--stage sft", "--stage dpo"):
        log = pretrain_on(1, f"{flags} {stage} {load} --save {(save := tmp_path / f'run{stage[-3:]}')}")
        assert list(logged_steps(log)) == [1, 2] and ("takes only its weights" in log) == bool(load)
        load = f"--load {save}"
    assert "give it as --load, with a new --save" in refusal_on(1, f"{flags} --stage sft --save {tmp_path}/run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stage ray_ppo", "use one of sft, dpo"),
        ("--stage sft --is-pairwise-dataset", "use --stage dpo"),
        ("--stage dpo --is-instruction-dataset", "use --stage sft"),
        ("--stage dpo --neat-pack", "does not pack"),
        ("--stage dpo --dpo-beta 0", "--dpo-beta is 0.0"),
        ("--is-instruction-dataset", "add --stage sft or dpo"),
    ],
)
def test_flags_that_do_not_fit_the_stage(flags, message):
    assert message in refusal_on(1, f"{DENSE} {flags}")


def test_samples_are_a_length_for_a_weighted_blend_in_fsdp2(letter_model, tmp_path):
    for name in "ab":
        builder = IndexedDatasetBuilder(f"{tmp_path}/{name}.bin")
        builder.add_document(torch.arange(100).numpy(), [100])
        builder.finalize(f"{tmp_path}/{name}.idx")
    flags = "--training.max_steps -1 --training.train_samples 4 --training.save_hf_weights false"
    log = fsdp2_on(1, letter_model, f"1 {tmp_path}/a 3 {tmp_path}/b", tmp_path / "out", flags)
    assert list(logged_steps(log)) == [1, 2]


@slow
def test_a_copy_of_the_script_that_gives_no_task_refuses_the_stage():
    status, output = launch([sys.executable, "-c", OLD_SCRIPT, *f"{DENSE} --stage sft".split()])
    assert status == 2 and "use posttrain_gpt.py" in output


def _own_stage(parser):
    parser.add_argument("--stage", type=int)
    parser.add_argument("--dpo-loss-type", default="kto")
    return parser


def _run_program(kind, flags):
    """Its first loss."""

    job, argv = (
        (gpt.datasets_provider, gpt.model_provider, ModelType.encoder_or_decoder, gpt.forward_step),
        flags.split(),
    )
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if kind == "posttrain":
            posttrain(gpt.task_provider, argv=argv)
        else:
            options = {"extra_args_provider": _own_stage} if kind == "own" else {"task_provider": gpt.task_provider}
            pretrain(*job, argv=argv, **options)
    return logged_steps(output.getvalue())[1]["lm loss"]


def test_each_program_trains_on_the_data_of_its_stage():
    def loss(kind, stage=""):
        return run_on_ranks(1, _run_program, kind, f"{DENSE} --train-iters 1 {stage}")[0]

    assert (
        loss("pretrain")
        == loss("own", "--stage 2")
        != loss("pretrain", "--stage sft")
        == loss("posttrain", "--stage sft")
    )
