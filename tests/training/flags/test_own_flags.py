"""A program that had a flag, or a LoRA, before we did keeps its own meaning for it."""

import contextlib
import io

import pytest
import torch

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.enums import ModelType
from megatron_npu.errors import ConfigError
from megatron_npu.options import fields_by_name, flags_of
from megatron_npu.training import get_args, gpt, posttrain, pretrain
from megatron_npu.training.arguments import LATER_OPTIONS, OPTION_GROUPS, core_transformer_config_from_args
from tests.launcher import run_on_ranks
from tests.training.commands import DENSE, MOE, figures, pretrain_on
from tests.training.flags.test_flag_tables import checked

FIELDS = fields_by_name(*OPTION_GROUPS)


def test_every_new_option_is_listed():
    assert FIELDS.keys() >= LATER_OPTIONS
    assert len(FIELDS.keys() - LATER_OPTIONS) == 284, "name a new option in LATER_OPTIONS, and leave this number"


def _every_later_flag(parser):
    for name in LATER_OPTIONS:
        parser.add_argument(*flags_of(FIELDS[name]), dest=name, default="mine")
    return parser


def _own_model(pre_process, post_process):
    args = get_args()
    assert args.lora_r == vars(args)["lora_r"] == "many" and args.skip_train == "mine"
    args.check_for_nan_in_loss_and_grad = False
    model = gpt.model_provider(pre_process, post_process)
    model.lora_config, model.decoder.layers[0].self_attention.linear_proj.lora = {"r": 1}, torch.nn.Identity()
    return model


def _run_program(flags):
    job = gpt.datasets_provider, _own_model, ModelType.encoder_or_decoder, gpt.forward_step
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pretrain(*job, extra_args_provider=_every_later_flag, argv=flags.split())
    return output.getvalue()


def test_we_act_on_none_of_a_programs_values(tmp_path):
    plain = f"{MOE} --train-iters 2 --eval-iters 1"
    flags = f"{plain} --lora-r many --stage 2 --pack yes --metrics-file {tmp_path}/mine --save {tmp_path}/run"
    log = "".join(run_on_ranks(1, _run_program, words)[0] for words in (f"{flags} --exit-interval 1", flags))
    expected = pretrain_on(1, plain)
    assert figures(log) == figures(expected) and log.splitlines()[-1] == expected.splitlines()[-1]
    assert not (tmp_path / "mine").exists() and "no effect" not in log
    stored = dist_checkpointing.load_common_state_dict(tmp_path / "run/iter_0000002")["args"]
    assert stored.lora_r == "many" and stored.check_for_nan_in_loss_and_grad is False


def test_a_program_may_take_only_the_flag_or_only_the_name():
    def own_flags(parser):
        parser.add_argument("--no-shuffle", dest="shuffle", action="store_false")
        parser.add_argument("--lora-rank", dest="lora_r", type=int, default=0)
        parser.add_argument("--pad", dest="pad_to_seq_lengths", action="store_true")
        parser.add_argument("--train-samples", type=int)

    args = checked(f"{DENSE} --no-shuffle --train-samples {2**70}", extra_args_provider=own_flags)
    assert (args.shuffle, args.lora_r, args.train_iters, args.notices) == (False, 0, 5, [])
    assert not core_transformer_config_from_args(args).variable_seq_lengths
    with pytest.raises(ConfigError, match=r"^unknown flag --lora-r; [^\n]*$"):
        checked(f"{DENSE} --lora-r 4", extra_args_provider=own_flags)


def _tune(flags):
    def own_flags(parser):
        parser.add_argument("--dpo-loss-type", default="kto")
        parser.add_argument("--no-shuffle", dest="shuffle", action="store_false")

    with contextlib.redirect_stdout(io.StringIO()) as output:
        posttrain(gpt.task_provider, extra_args_provider=own_flags, argv=flags.split())
    return output.getvalue()


def test_our_tasks_do_not_read_them_either():
    flags = f"{DENSE} --stage dpo --train-iters 2"
    assert figures(run_on_ranks(1, _tune, f"{flags} --no-shuffle")[0]) == figures(pretrain_on(1, flags))
