"""`plan` and `verify` on a fork's entry script."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from megatron_npu.tools import cli
from megatron_npu.training.handover import hand_over
from tests.tools.plan.launches import leave_process_group
from tests.training.commands import ROOT

SCRIPT = shlex.quote(str(Path(__file__).with_name("fork_script.py")))
SIZES = "--hidden-size 256 --num-attention-heads 4"
GPT = f"{SIZES} --num-layers 24 --seq-length 2048 --micro-batch-size 1"
FORK = f"{SCRIPT} --save /no/folder {SIZES} -r 5"  # the short flag follows one that the toy replaces
GATED = f"--spec gated_layer layer_spec --gate-init 0.5 --hard-token-weight 0.1 {GPT}"
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
CALL = """from megatron_npu.training import gpt, pretrain
job = gpt.datasets_provider, gpt.model_provider, None, gpt.forward_step
"""


@pytest.fixture
def run(capfd):
    """The status, stdout and stderr of a command, which must leave this process as it was."""

    def state():
        return sys.argv[:], sys.path[:], sys.modules["__main__"], sys.stdout, os.environ.get("WORLD_SIZE")

    def run(line):
        leave_process_group()
        before = state()
        try:
            status = cli.main(shlex.split(line)) or 0
        except SystemExit as stop:
            status = stop.code
        sys.modules.pop("gated_layer", None)
        assert state() == before and hand_over(None) is None
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "examples" / "fork", tmp_path / "my fork") / "pretrain_gated.py"


def planned(run, line):
    status, output, errors = run(f"plan --json {line}")
    assert status == 0, errors
    return json.loads(output)


def test_plan_counts_the_examples_gates_and_says_what_it_cannot_know(run, example):
    before, after = (f"--world-size 4 '{example}' {GATED}", f"'{example}' {GATED} --world-size 4")
    fork, standard = planned(run, before), planned(run, f"--world-size 4 {GPT}")
    assert fork["parameters"] == standard["parameters"] + 24 * 256 and fork["world_size"] == 4
    assert fork == planned(run, after)
    assert any("activations" in text and example.name in text for text in fork["assumptions"])


def test_plan_follows_a_scripts_defaults_and_keeps_its_printing_out_of_the_json(run):
    status, output, errors = run(f"plan --json --world-size 8 {FORK} --corpus settings.py --adapted-layers 1 2 20")
    assert status == 0 and "rank 0 of 8" in errors and "building the model" in errors and "trained" not in errors
    fork, standard = json.loads(output), planned(run, f"--world-size 8 {GPT} {TP} --bf16")
    assert fork["parameters"] == standard["parameters"] + 3 * (2 * 256 * 5 + 1)
    assert (fork["layout"], fork["adapter_parameters"]) == (standard["layout"], 0)


def test_a_suggestion_holds_the_scripts_flags_and_parameters(run):
    wide = f"{SCRIPT} -- --save /no/folder {SIZES} --global-batch-size 8 -r 8192"
    report = planned(run, f"--world-size 2 --device-memory-gb 64 --suggest {wide}")
    assert any("remove the script's defaults for --recompute-granularity" in text for text in report["warnings"])
    other = next(each for each in report["suggestions"] if "--tensor-model-parallel-size 1" in each["flags"])
    again = planned(run, f"--world-size 2 {SCRIPT} {shlex.join(other['argv'])}")
    assert again["parameters"] == report["parameters"] and again["layout"]["tp"] == 1


@pytest.mark.parametrize("name", ["pretrain_gpt.py", "posttrain_gpt.py"])
def test_our_own_scripts_are_planned_as_no_script_is(run, name):
    flags = f"{GPT} --stage sft --lora-target-modules linear_qkv"
    assert planned(run, f"'{ROOT / name}' {flags}")["stages"] == planned(run, flags)["stages"]


def test_help_lists_the_scripts_flags_too(run):
    status, output, _ = run(f"plan {SCRIPT} --help")
    assert status == 0 and "--device-memory-gb" in output and "The width of each adapter." in output


@pytest.mark.parametrize("command", ["plan", "verify"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def main(): ...", "ended without calling"),
        ("import sys\nsys.exit(0)", "exited"),
        ("import sys\nsys.exit('no licence')", "SystemExit: no licence"),
        ("\n{}['key']", "line 2, in <module>"),
        ("print 'two'", "SyntaxError"),
        ("import megatron.core", "megatron-npu upstream port"),
        ("import torch\ntorch.distributed.init_process_group('gloo')", "no process group"),
        ("from megatron_npu.training.initialize import initialize_megatron as f\nf()", "calls initialize_megatron"),
        (f"{CALL}pretrain(*job, extra_args_provider=lambda parser: 1 / 0)", "ZeroDivisionError"),
        (f"{CALL}pretrain(*job, argv='{GPT} --stage sft'.split())", "--stage sft needs a task"),
    ],
)
def test_a_script_that_gives_no_job_is_a_mistake(run, tmp_path, command, text, message):
    (script := tmp_path / "train.py").write_text(text)
    status, output, errors = run(f"{command} '{script}' {GPT}")
    assert (status, output) == (2, "") and message in errors and "runpy" not in errors, errors


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"absent.py {GPT}", "absent.py is not a file"),
        (f"launch.sh {GPT}", "launch.sh is a shell script"),
        (f"--nproc-per-node 8 {FORK}", "give --world-size in place of torchrun's flags"),
        (f"{GPT} --settings settings.py", "unknown flag --settings"),
        (f"{SCRIPT} --save /no/folder {SIZES}", "required: -r/--lora-r"),
        (f"{FORK} --corpsu a", "did you mean --corpus"),
        (f"{FORK} --suggest --device-memory-gb 1", "have --suggest; put this command's flags before the script"),
        (f"{FORK} --habit reads-values", "self.scale.item()"),
    ],
)
def test_a_wrong_command_line_is_a_mistake(run, line, message):
    status, output, errors = run(f"plan {line}")
    assert (status, output) == (2, "") and message in errors, errors


def test_the_example_passes_and_fails_without_its_attribute(run, example):
    line = f"verify '{example}' --world-size 2 {GATED} {TP}"
    status, output, errors = run(line)
    assert status == 0 and "--hard-token-weight 0.1" in output and "slopes:" in output, output + errors
    layer = example.with_name("gated_layer.py")
    layer.write_text(layer.read_text().replace("self.gate.sequence_parallel =", "_ ="))
    status, output, _ = run(line)
    assert status == 1 and "the gradient of decoder.layers.2.gate differs in step 1" in output


def test_a_fork_with_defaults_absent_data_and_random_weights_passes(run):
    layout = "--world-size 2 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --adapted-layers 1 3"
    status, output, errors = run(f"verify {FORK} {layout} --corpus /no/corpus.json")
    assert status == 0 and "2 ranks, PP=2" in output and "--lora-r 5 --adapted-layers 1 3" in output, output + errors
    assert "generated tokens, since the script's datasets do not work in the toy: FileNotFoundError" in output
    assert "decoder.layers.2.pre_mlp_layernorm.up.weight and 1 more depend on the layout" in output
    assert "switched off: --bf16" in output and "not checked" not in output


@pytest.mark.parametrize(
    ("habit", "fault"),
    [
        ("forgets", "the gradient of decoder.layers.1.pre_mlp_layernorm.scale differs in step 1"),
        ("loss-by-layout", "weighted loss differs in step 1"),
        ("unequal-replicas", "the initial weight of decoder.layers.1.pre_mlp_layernorm.scale differs"),
        ("start-by-layout", "the initial weight of decoder.layers.1.pre_mlp_layernorm.scale differs"),
        ("spread-by-layout", "the initial weight of decoder.layers.1.pre_mlp_layernorm.down.weight differs"),
    ],
)
def test_a_fork_that_is_wrong_under_its_default_layout_fails(run, habit, fault):
    status, output, errors = run(f"verify --world-size 2 {FORK} --habit {habit}")
    assert status == 1 and "TP=2" in output and fault in output.splitlines()[-1], output + errors


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("--context-parallel-size 2 --habit mean-of-means --corpus /no/corpus.json", "weighted loss differs in step 1"),
        ("--pipeline-model-parallel-size 2 --habit doubles --adapted-layers 4", "pre_mlp_layernorm.scale differs: on"),
    ],
)
def test_a_fault_that_needs_masked_tokens_or_the_toys_last_layer_is_found(run, flags, fault):
    status, output, errors = run(f"verify --world-size 2 {FORK} --tensor-model-parallel-size 1 {flags}")
    assert status == 1 and fault in output.splitlines()[-1], output + errors


def test_a_spec_whose_parameter_the_toy_lacks_is_refused(run):
    status, _, errors = run(f"verify --world-size 1 {GPT} --spec tests.tools.plan.specs late")
    assert status == 2 and "the real model has decoder.layers.*.gate, which the toy lacks" in errors, errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--adapted-layers 20", "the real model has decoder.layers.*.pre_mlp_layernorm.down.weight"),
        ("--corpus /no/corpus.json --habit own-keys", "it fails too: KeyError: 'token_weights'"),
    ],
)
def test_a_fork_that_the_toy_cannot_check_is_refused(run, flags, message):
    status, output, errors = run(f"verify --world-size 2 {FORK} {flags}")
    assert status == 2 and message in errors and "fit the toy: " in errors and "PASSED" not in output, errors


@pytest.mark.slow
@pytest.mark.parametrize(("length", "ids", "is_used"), [(33, 61, True), (65, 61, False), (33, 5000, False)])
def test_the_scripts_data_is_used_if_it_fits_the_toy(run, tmp_path, length, ids, is_used):
    rows = [[(start + 7 * index**2) % ids for index in range(length)] for start in range(5)]
    (corpus := tmp_path / "corpus.json").write_text(json.dumps(rows))
    status, output, errors = run(f"verify --world-size 2 {FORK} --corpus '{corpus}' --position-embedding-type rope")
    assert status == 0 and ("generated tokens" not in output) == is_used, output + errors


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--stage sft --calculate-per-token-loss", "--stage dpo"])
def test_a_script_that_calls_posttrain_passes(run, flags):
    status, output, errors = run(f"verify '{ROOT / 'posttrain_gpt.py'}' --world-size 2 {GPT} {TP} {flags}")
    assert status == 0, output + errors


@pytest.mark.slow
def test_a_loss_that_curves_within_the_slopes_step_passes(run):
    sparse = (
        "--multi-latent-attention --q-lora-rank 64 --enable-dsa-indexer --index-topk-freq 2 --indexer-loss-coeff 0.1"
    )
    plain = "--disable-bias-linear --position-embedding-type rope --normalization RMSNorm --attention-dropout 0"
    layout = "--world-size 2 --pipeline-model-parallel-size 2 --num-layer-list 11,13"
    status, output, errors = run(f"verify '{ROOT / 'pretrain_gpt.py'}' {GPT} {sparse} {plain} {layout}")
    assert status == 0 and "slopes:" in output, output + errors
