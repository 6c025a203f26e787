"""Packed records with a router's loss, which must leave their padding out."""

import pytest

from megatron_npu.errors import ConfigError
from megatron_npu.training.data.batches import Padding
from megatron_npu.training.engines.fsdp2.inputs import RecordInputs
from tests.training.commands import logged_steps
from tests.training.engines.fsdp2.commands import fsdp2_on, write_model, write_records
from tests.training.tasks.records import Rows, random_records, sample_of


def test_a_packed_micro_batch_has_the_losses_of_its_records_in_rows_of_their_own(tmp_path):
    write_records(data := tmp_path / "records.jsonl")
    model = write_model(tmp_path / "model", "qwen3_moe", output_router_logits=True)
    flags = "--training.max_steps -1 --training.num_train_epochs 1 --data.max_samples 4 --data.cutoff_len 40"
    apart = logged_steps(fsdp2_on(1, model, data, tmp_path / "a", f"{flags} --training.per_device_train_batch_size 4"))
    for ranks in (1, 2):
        log = fsdp2_on(ranks, model, data, tmp_path / str(ranks), f"{flags} --data.packing --parallel.cp_size {ranks}")
        (packed,) = logged_steps(log).values()
        assert packed["consumed samples"] == 2
        for name in ("lm loss", "load_balancing_loss", "grad norm"):
            assert packed[name] == pytest.approx(apart[1][name], rel=1e-5)


def test_what_would_let_records_see_each_other_is_refused():
    class WithoutBase:
        base_model = property(lambda self: self)

    rows = [random_records([(3, 1), (2, 1)], 9)]
    batch = Rows(rows).collate(list(map(sample_of, rows)), Padding(8))
    with pytest.raises(ConfigError, match="set the task's is_packed"):
        RecordInputs(WithoutBase(), is_packed=False, has_router_loss=False).of(batch)
    (inputs := RecordInputs(WithoutBase(), is_packed=True, has_router_loss=True)).of(batch)
    with pytest.raises(ConfigError, match="cannot both keep packed records apart"):
        inputs.check()
