"""The command's other tests use a large Adam epsilon. In float64, the usual one gives plain transformers' results."""

import pytest
import torch

from tests.launcher import run_on_ranks
from tests.models import assert_close
from tests.rounding import in_float64
from tests.training.commands import figures
from tests.training.engines.fsdp2 import commands
from tests.training.engines.fsdp2.test_trainer import ACCUMULATE, META, plain_fine_tuning

transformers = pytest.importorskip("transformers")
EPSILON = 1e-8


def train_in_float64(flags):
    with in_float64():
        return commands._train(flags)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", f"--parallel.fsdp_size 2 --parallel.tp_size 2 --parallel.ep_size 2 {ACCUMULATE} 2"),
        pytest.param(
            "mixtral", "--parallel.fsdp_size 4 --parallel.ep_size 2 --parallel.ep_fsdp_size 2", marks=pytest.mark.slow
        ),
        pytest.param("llama", f"--parallel.fsdp_size 2 --parallel.cp_size 2 {ACCUMULATE} 2", marks=pytest.mark.slow),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_in_float64_fine_tuning_equals_plain_transformers_with_the_usual_epsilon(tmp_path, family, layout):
    data, out, eager = tmp_path / "records.jsonl", tmp_path / "out", {"experts_implementation": "eager"}
    commands.write_records(data)
    with in_float64():
        folder = commands.write_model(tmp_path / "model", family, dtype=torch.float64)
        expected, expected_figures = plain_fine_tuning(folder, data, eps=EPSILON, **eager)
    flags = f"""{commands.BASE} {layout} {META} --training.disable_shuffling --training.adam_epsilon {EPSILON}
        --model.model_name_or_path {folder} --data.dataset {data} --training.output_dir {out}"""
    log = "".join(run_on_ranks(4, train_in_float64, flags))
    assert figures(log) == pytest.approx(expected_figures, rel=1e-6)  # the log has seven digits
    found = transformers.AutoModelForCausalLM.from_pretrained(out / "huggingface", dtype=torch.float64)
    for name, weight in expected.named_parameters():
        assert_close(found.get_parameter(name), weight, name, 1e-8)
