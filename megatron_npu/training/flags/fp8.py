"""What start-up says about FP8's flags. The config checks the rest."""

import argparse

from megatron_npu.core.transformer.fp8 import RECIPE, Fp8Options, recipe_problem
from megatron_npu.errors import ConfigError
from megatron_npu.options import flags_of, options_of


def check_fp8_flags(args: argparse.Namespace) -> None:
    fields = (field for field, _ in options_of(Fp8Options))
    given = {field.name: flags_of(field)[0] for field in fields if getattr(args, field.name) != field.default}
    if not args.fp8:
        if args.fp8_recipe not in (RECIPE, Fp8Options.fp8_recipe):
            raise ConfigError(recipe_problem(args.fp8_recipe))
        if given:
            args.notices.append(f"without --fp8-format there is no use for {', '.join(given.values())}")
        return
    counts = [flag for name, flag in given.items() if name.startswith("num_layers")]
    if counts and not args.first_last_layers_bf16:
        args.notices.append(f"without --first-last-layers-bf16 there is no use for {', '.join(counts)}")
    if args.use_ascend_mc2:
        args.notices.append("--use-ascend-mc2 takes no 8-bit factors, so --fp8-format turns it off in the layers")
