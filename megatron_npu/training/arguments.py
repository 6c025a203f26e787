"""Parses the command line of `pretrain`, before any process group exists. `validation.py` checks the result."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_npu.options import FlagParser, flags_of, options_of
from megatron_npu.training import hugging_face
from megatron_npu.training.checkpointing.stored_flags import apply_stored_flags
from megatron_npu.training.flags.groups import FOREIGN_FLAGS as FOREIGN_FLAGS
from megatron_npu.training.flags.groups import LATER_OPTIONS as LATER_OPTIONS
from megatron_npu.training.flags.groups import OPTION_GROUPS as OPTION_GROUPS
from megatron_npu.training.flags.layer_spec import settle_spec
from megatron_npu.training.flags.model import UPSTREAM_NAMES
from megatron_npu.training.flags.model import core_transformer_config_from_args as core_transformer_config_from_args
from megatron_npu.training.flags.own_flags import add_own_flags, our_view
from megatron_npu.training.flags.routing import settle_routing
from megatron_npu.training.hugging_face.config import ModelConfig
from megatron_npu.training.validation import REQUIRED_OPTIONS as REQUIRED_OPTIONS
from megatron_npu.training.validation import bad_options
from megatron_npu.training.validation import topology_from_args as topology_from_args
from megatron_npu.training.validation import validate_args as validate_args

ExtraArgsProvider = Callable[[argparse.ArgumentParser], argparse.ArgumentParser]


class _Parser(FlagParser):
    def known_problems(self, args: argparse.Namespace) -> list[str]:
        return [*FOREIGN_FLAGS.refusals(args), *(problem for _, problem in bad_options(our_view(args)))]

    def _limit_problems(self, args: argparse.Namespace) -> Iterator[str]:
        return super()._limit_problems(our_view(args))


def build_parser(extra_args_provider: ExtraArgsProvider | None = None) -> FlagParser:
    parser = _Parser("megatron-npu pretrain", "Train a GPT or Mixture-of-Experts model.")
    for config_class, title in OPTION_GROUPS.items():
        parser.add_options(config_class, title, checks_choices=False)
    add_own_flags(parser, extra_args_provider, LATER_OPTIONS)
    FOREIGN_FLAGS.add_to(parser)
    return parser


def parse_args(
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: dict[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> argparse.Namespace:
    parser = build_parser(extra_args_provider)
    parser.set_defaults(**{UPSTREAM_NAMES.get(name, name): value for name, value in (args_defaults or {}).items()})
    args = parser.parse_flags(argv)
    args.parse_notices = []
    _drop_empty_paths(our_view(args))
    _prefer_old_expert_width(args, argv)
    given = settle_spec(our_view(args), parser.typed_options(argv)) | settle_routing(args)
    if args.load and hugging_face.is_hugging_face_folder(args.load):
        hugging_face.apply_model_flags(args, given)
        _compare_model_type(args)
    else:
        apply_stored_flags(args, given)
    return args


def _drop_empty_paths(args: argparse.Namespace) -> None:
    """An unset shell variable gives an empty path, which would otherwise mean the current folder."""
    for field, spec in options_of(*OPTION_GROUPS):
        if spec.path and getattr(args, field.name) == "":
            setattr(args, field.name, field.default)
            if field.name in ("save", "load"):
                args.parse_notices.append(f"--{field.name} is empty, and counts as not given")


def _prefer_old_expert_width(args: argparse.Namespace, argv: Sequence[str] | None) -> None:
    """As in MindSpeed-LLM, --moe-intermediate-size wins over --moe-ffn-hidden-size, in either order."""
    parser = FlagParser(add_help=False)
    parser.add_argument("--moe-intermediate-size", dest="width", type=int, default=args.moe_ffn_hidden_size)
    args.moe_ffn_hidden_size = parser.parse_known_args(argv)[0].width


def _compare_model_type(args: argparse.Namespace) -> None:
    named, family = args.model_type_hf, ModelConfig.of_folder(args.load).family
    if named and not family.is_named(named):
        found = family.model_type
        args.parse_notices.append(f"--model-type-hf is {named}, but --load holds a {found} model and is read as one")


def inert_flags(args: argparse.Namespace) -> list[str]:
    """The flags that were given and do nothing."""
    options = options_of(*OPTION_GROUPS)
    own = [flags_of(field)[0] for field, spec in options if spec.inert and getattr(args, field.name) != field.default]
    return own + FOREIGN_FLAGS.ignored(args)
