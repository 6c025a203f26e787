import json

import pytest

from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.tools.plan.stages import bubble
from tests.tools.plan.launches import DEEPSEEK_V3, QWEN3_30B, command, plan, recorded_launch

SMALL = "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --micro-batch-size 1"
GIB = 2**30


def test_qwen3_has_its_published_size_and_needs_no_file(capsys):
    report = plan(capsys, f"{QWEN3_30B} --world-size 16 --transformer-impl local")
    assert (report["parameters"], report["active_parameters"]) == (30_532_122_624, 3_353_032_704)
    assert [stage["layers"] for stage in report["stages"]] == [list(range(24)), list(range(24, 48))]
    assert [stage["passes_in_flight"] for stage in report["stages"]] == [2, 1]
    assert report["peak_bytes_per_rank"] == max(stage["peak_bytes"] for stage in report["stages"])
    assert report["ignored_flags"] == ["--transformer-impl"] and not report["assumptions"]


def test_mtp_and_copies_of_the_embedding_are_not_among_the_parameters(capsys):
    report = plan(capsys, f"{DEEPSEEK_V3} --world-size 64 --pipeline-model-parallel-size 2")
    assert report["parameters"] == pytest.approx(671e9, rel=1e-3)
    assert report["mtp_parameters"] == pytest.approx(11.6e9, rel=1e-2)
    assert report["stages"][-1]["layers"][-1] == 60


def test_all_that_is_wrong_is_told_at_once(capsys):
    wrong = "--tensor-model-parallel-size 3 --moe-zero-memory level0 --hidden-dropout 2 --use-flash-atn --fp16"
    wrong += " --split 0,0,0"
    status, output, errors = command(capsys, f"plan --json --world-size 16 {QWEN3_30B} {wrong}")
    assert (status, output) == (2, "")
    for part in ("did you mean --use-flash-attn", "--hidden-dropout is 2", "world size 16", "--num-attention-heads 32"):
        assert part in errors
    assert "--moe-zero-memory level0 or level1 needs" in errors and "--bf16 cannot be combined with --fp16" in errors
    assert "--split is '0,0,0'" in errors


def test_a_blend_is_checked_without_its_files(capsys):
    assert "--split" in plan(capsys, f"{SMALL} --data-path 0.3 a 0.7 b")["warnings"][-1]
    status, _, errors = command(capsys, f"plan {SMALL} --data-path 0.3 a b c --split 9,1")
    assert status == 2 and "weights for only some of its prefixes" in errors


@pytest.mark.parametrize(
    ("flags", "size", "assumption"),
    [
        ("--tokenizer-type NullTokenizer --vocab-size 128", 256, None),
        ("--tokenizer-type Llama2Tokenizer --tokenizer-model /no/file --vocab-size 32000", 32000, "as --vocab-size"),
        ("", 131072, "a guess"),
    ],
)
def test_the_vocabulary_comes_from_the_tokenizer_the_flags_or_a_guess(capsys, flags, size, assumption):
    report = plan(capsys, f"--world-size 1 {SMALL} {flags}")
    assert report["vocabulary"] == size
    assert [assumption in text for text in report["assumptions"]] == ([True] if assumption else [])
    assert "--lr" in report["warnings"][-1]


def test_a_hugging_face_folder_gives_the_model(capsys, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "num_key_value_heads": 4, "vocab_size": 100, "tie_word_embeddings": False, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = plan(capsys, f"--load {tmp_path} --seq-length 16 --micro-batch-size 1")
    assert report["parameters"] == 2 * (4 * 32 * 32 + 3 * 32 * 48 + 2 * 32) + 2 * 100 * 32 + 32


def test_the_text_says_what_was_assumed_and_whether_it_fits(capsys):
    status, output, _ = command(capsys, f"plan {SMALL} --pipeline-model-parallel-size 2 --device-memory-gb 0.001")
    assert status == 0
    for part in ("a world size of 2", "does NOT fit 1.0 MiB", "bubble 50.0%", " 2-3 ", "Sent by a rank"):
        assert part in output


@pytest.mark.parametrize(
    "schedule", [Schedule(1, 3), Schedule(4, 2), Schedule(4, 9), Schedule(3, 6, 2), Schedule(2, 8, 4)]
)
def test_the_bubble_is_the_idle_time_of_the_schedule(schedule):
    length = max(end for _, end in schedule.timeline().values())
    assert bubble(schedule) == pytest.approx(1 - 3 * schedule.microbatches * schedule.chunks / length)


def test_the_buffers_of_hccl_count_towards_the_fit(capsys, monkeypatch):
    def buffers(flags):
        report = plan(capsys, f"{SMALL} --world-size 8 --tensor-model-parallel-size 2 {flags} --device-memory-gb 0.5")
        return report["fits"], {name: size / 2**20 for name, size in report["stages"][0]["hccl_buffers"].items()}

    monkeypatch.setenv("HCCL_BUFFSIZE", "150")
    monkeypatch.delenv("P2P_HCCL_BUFFSIZE", raising=False)
    assert buffers("") == (False, {"world": 32, "tp": 300, "dp-cp": 300})
    flags = "--pipeline-model-parallel-size 2 --hccl-group-buffer tp:10;dp:20;pp:3;embd:4;default_group:5"
    assert buffers(flags) == (True, {"world": 10, "tp": 20, "dp-cp": 40, "embedding": 8, "links": 12})


def test_suggestions_fit_and_are_what_plan_says_of_them(capsys):
    # The launch's own layout does not even divide the world.
    flags = f"{QWEN3_30B} --num-layers 7 --world-size 8 --pipeline-model-parallel-size 3"
    suggestions = plan(capsys, f"{flags} --device-memory-gb 20 --suggest --devices-per-node 2")["suggestions"]
    times = [each["relative_step_time"] for each in suggestions]
    assert len(times) > 3 and times == sorted(times) and times[0] == 1
    assert all(each["peak_bytes_per_rank"] < each["needed_bytes_per_rank"] <= 20 * GIB for each in suggestions)
    for each in (suggestions[0], next(each for each in suggestions if "--num-layer-list" in each["flags"])):
        report = plan(capsys, "--world-size 8 " + " ".join(each["argv"]))
        assert report["peak_bytes_per_rank"] == pytest.approx(each["peak_bytes_per_rank"], rel=0.01)


def test_suggest_says_when_nothing_fits_or_the_memory_is_missing(capsys):
    assert (
        "No layout of 2 ranks fits"
        in command(capsys, f"plan {SMALL} --world-size 2 --suggest --device-memory-gb 1e-3")[1]
    )
    status, _, errors = command(capsys, f"plan {SMALL} --suggest")
    assert status == 2 and "--suggest needs --device-memory-gb" in errors


@pytest.mark.slow
@pytest.mark.parametrize("index", range(12))
def test_recorded_launches_have_their_published_sizes(capsys, index):
    flags, published = recorded_launch(index)
    report = plan(capsys, flags)
    assert not report["assumptions"] or "as --vocab-size says" in report["assumptions"][0]
    if published is None:
        pytest.skip("this launch has no published parameter count")
    assert report["parameters"] == pytest.approx(published, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(15))
def test_the_launches_of_later_families_are_accepted_and_have_their_published_sizes(capsys, index):
    # Hunyuan 3, LongCat-Flash, GLM-Z1, MiniMax-M2, Gemma 2, DeepSeek-V3.2, GLM-5.2 and V3. The rest are cut or padded.
    billions = {2: 295, 3: 560, 5: 32.6, 8: 229, 9: 27.2, 10: 671, 11: 744, 14: 671}
    report = plan(capsys, recorded_launch(index, "more-launches.jsonl")[0])
    assert report["peak_bytes_per_rank"] > 2**30
    if index in billions:
        assert report["parameters"] == pytest.approx(billions[index] * 1e9, rel=0.005)
