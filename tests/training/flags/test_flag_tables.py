"""Every flag of a user's script is honoured, listed as doing nothing, or refused by name."""

import csv
import gc
import json
import runpy
import sys
from unittest import mock

import pytest

from megatron_npu.errors import ConfigError
from megatron_npu.options import flags_of, options_of
from megatron_npu.training.arguments import FOREIGN_FLAGS, OPTION_GROUPS, inert_flags, parse_args, validate_args
from megatron_npu.training.training import train
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import build_run
from tests.training.commands import DENSE, MOE, ROOT, free_port, launch, logged_steps, pretrain_on


def checked(flags, world_size=1, **options):
    args = parse_args(argv=flags.split() if isinstance(flags, str) else flags, **options)
    validate_args(args, world_size)
    return args


def test_the_reference_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_flags.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run: python docs/write_flags.py"


def test_no_flag_of_ours_stands_in_a_table_too():
    own = {flag for group in OPTION_GROUPS for field, _ in options_of(group) for flag in flags_of(field)}
    assert not own & FOREIGN_FLAGS.flags.keys()


def test_real_launches_pass_unchanged(reference_dir):
    launches = list(map(json.loads, (reference_dir.parent / "launches.jsonl").read_text().splitlines()))
    assert len(launches) == 12
    for each in launches:
        args = checked(each["argv"], each["world_size"])
        assert args.num_microbatches * args.micro_batch_size * args.data_parallel_size == args.global_batch_size


def test_each_flag_seen_in_real_scripts_gets_its_due(reference_dir):
    with (reference_dir.parent / "flags.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len(rows) > 200
    same_result = ("--schedules-method", "--longrope-freqs-type", "--mamba-expand")
    same_result += ("--init-norm-weight-in-fp32", "--rmsnorm-weight-in-fp32", "--no-use-sparse-c8-indexer")
    for row in rows:
        flag, is_needed = row["flag"], row["tier"] != "3" and row["kind"] != "speed"
        value = row["values_seen"].split(" (")[0].removesuffix("...")
        value = f"mindspeed_llm.tasks.models.spec.{value}" if flag == "--spec" else value
        try:
            args = parse_args(argv=[flag, *([] if row["type"] == "switch" else value.split())])
        except ConfigError as error:
            assert not is_needed and flag in str(error), error
            assert "unknown flag" not in str(error) or flag.endswith("-stag"), error
            continue
        assert not (is_needed and list(FOREIGN_FLAGS.refusals(args))), flag
        if (is_needed or row["kind"] == "math") and flag not in same_result:
            assert not inert_flags(args), flag


def test_a_flag_is_judged_by_its_value_and_the_last_one_wins():
    flags = f"{DENSE} --moe-zerc --shape-order BNSD --num-distributed-optimizer-instances 64"
    flags += " --num-distributed-optimizer-instances=1"
    assert inert_flags(checked(flags)) == ["--moe-zerc", "--shape-order", "--num-distributed-optimizer-instances"]
    with pytest.raises(ConfigError, match=r"^--num-distributed-optimizer-instances 8 is not supported; the nearest is"):
        checked(f"{flags} --num-distributed-optimizer-instances 8")


def test_a_program_may_declare_a_known_flag_as_its_own():
    def extra_flags(parser):
        parser.add_argument("--post-norm", action="store_true")
        parser.add_argument_group("mine").add_argument("--workers", type=int, default=7)

    args = checked(f"{DENSE} --post-norm", extra_args_provider=extra_flags)
    assert args.post_norm and args.workers == 7


def test_refusals_bad_values_and_broken_rules_come_in_one_error():
    flags = "--openai-gelu --lr-decay-style steep --clip-grad -1 --global-batch-size 7 --o2-gradient --ckpt-step 1"
    with pytest.raises(ConfigError) as caught:
        checked(f"{DENSE} {flags} --load /no/such/folder --no-position-embedding")
    named = {problem.split()[0] for problem in caught.value.problems}
    assert named == {*(word for word in flags.split()[:-2] if word.startswith("--")), "--no-position-embedding"}
    with pytest.raises(ConfigError, match=r"(?s)unknown flag --lr-decay;.*--openai-gelu is not supported"):
        checked(f"{DENSE} --openai-gelu --lr-decay 3")


def test_old_spellings_win_as_they_do_in_mindspeed():
    args = checked(f"--moe-intermediate-size 24 {MOE} --router-gating-in-fp32")
    assert (args.moe_ffn_hidden_size, args.moe_router_dtype) == (24, "fp32")
    args = checked(f"{MOE} --n-shared-experts 2 --moe-shared-expert-intermediate-size 8")
    assert args.moe_shared_expert_intermediate_size == 8
    assert "overrides --n-shared-experts" in args.notices[0]


def test_a_model_type_that_differs_from_the_folder_is_told(tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 61, **sizes}))
    assert not checked(f"{DENSE} --load {tmp_path} --model-type-hf llama2").notices
    assert "holds a llama model" in checked(f"{DENSE} --load {tmp_path} --model-type-hf qwen3").notices[0]


def _collections():
    collections, run = [], build_run(f"{DENSE} --manual-gc --manual-gc-interval 2")
    with mock.patch.object(gc, "collect", lambda: collections.append((run.progress.iteration, gc.isenabled()))):
        train(run)
    return collections, gc.isenabled()


def test_manual_gc_collects_at_its_interval_only():
    assert run_on_ranks(1, _collections) == [([(0, False), (2, False), (4, False)], True)]


def test_start_up_lists_what_does_nothing():
    log = pretrain_on(1, f"{DENSE} --train-iters 1 --manual-gc --moe-zerc --attention-mask-type general")
    assert "no effect: --moe-zerc" in log and "--attention-mask-type general masks" in log


@pytest.mark.parametrize(("name", "world_size"), [("qwen3_30b_a3b", 16), ("mixtral_8x7b", 32), ("deepseek_v2_lite", 8)])
def test_the_full_size_examples_are_valid_launches(tmp_path, name, world_size):
    (python := tmp_path / "python").write_text('#!/bin/sh\n[ "$1" = -c ] || printf "%s\\n" "$@"\n')
    python.chmod(0o755)
    command = ["bash", f"examples/pretrain_{name}.sh", "--lr", "0.5"]
    environment = {"PYTHON": str(python), "DATA_PATH": "1 a 2 b", "TOKENIZER_MODEL": "my folder", "NODE_RANK": "1"}
    launcher, flags = launch(command, **environment)[1].split("pretrain_gpt.py\n")
    assert f"--nproc_per_node 8 --nnodes {world_size // 8} --node_rank 1" in " ".join(launcher.split())
    args = checked(flags.splitlines(), world_size)
    assert (args.lr, args.data_path, args.tokenizer_model) == (0.5, ["1", "a", "2", "b"], "my folder")
    assert not inert_flags(args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters"), [("qwen3_30b_a3b", 30.5e9), ("mixtral_8x7b", 46.7e9), ("deepseek_v2_lite", 15.7e9)]
)
def test_the_full_size_examples_have_the_published_sizes_and_fit(name, parameters):
    status, output = launch(["bash", f"examples/pretrain_{name}.sh", "plan", "--json"], PYTHON=sys.executable)
    assert status == 0, output
    plan = json.loads(output[output.index("{") :])
    assert plan["parameters"] == pytest.approx(parameters, rel=0.005)
    assert plan["peak_bytes_per_rank"] < 56 * 2**30


@pytest.mark.slow
def test_the_older_launcher_works():
    launcher = f"-m torch.distributed.launch --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    status, output = launch([sys.executable, *launcher.split(), "pretrain_gpt.py", *DENSE.split()])
    assert status == 0, output
    assert list(logged_steps(output)) == [1, 2, 3, 4, 5]
