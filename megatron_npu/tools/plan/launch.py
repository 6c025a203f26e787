"""A command line of `pretrain` as a value: checked with no file or device, and edited by option name."""

import argparse
import dataclasses
import functools
import itertools
import math
import re
import shlex
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron_npu.core.datasets.utils import get_blend_from_list
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import default_of, fields_by_name, flags_of, problems_of
from megatron_npu.tools.plan.script import Script
from megatron_npu.training.arguments import OPTION_GROUPS, parse_args, validate_args
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.layer_spec import names_custom_spec
from megatron_npu.training.flags.lora import LoraFlags
from megatron_npu.training.flags.model import UPSTREAM_NAMES
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.job import Job
from megatron_npu.training.tokenizer import TokenizerConfig

_DATA_PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
# A run needs these, but they have no bearing on its size or on how its gradients are computed.
_STAND_INS = {"train_iters": 1_000_000, "lr": 1.0, "tokenizer_type": "NullTokenizer"}
_FIELDS = fields_by_name(*OPTION_GROUPS)
_FLAG = re.compile(r"--|-[A-Za-z]")  # a script may have short flags


def flag_of(name: str) -> str:
    return flags_of(_FIELDS[name])[0]


def layout_options(layout: Topology) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }


def _words(name: str, value: Any) -> list[str]:
    field = _FIELDS[name]
    if value is None or isinstance(value, bool):
        return [flag_of(name)] if value is not None and value != bool(field.default) else []
    if isinstance(value, list) and field.metadata["option"].parse is None:
        return [flag_of(name), *map(str, value)] if value else []
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value).replace(" ", "")
    return [flag_of(name), text]


@dataclasses.dataclass(frozen=True)
class Launch:
    words: tuple[str, ...] = ()
    world_size: int | None = None  # None: the fewest ranks that hold the layout
    script: Script | None = None  # None: the model, data and loss of `megatron-npu pretrain`
    edited: frozenset[str] = frozenset()  # options for which the script's defaults no longer hold

    def __str__(self) -> str:
        return shlex.join(self.words)

    @property
    def job(self) -> Job:
        """The job that these words start."""
        if self.script is None:
            return Job(argv=self.words)
        job = self.script.job
        defaults = {UPSTREAM_NAMES.get(name, name): value for name, value in (job.args_defaults or {}).items()}
        defaults |= {name: default_of(_FIELDS[name]) for name in self.edited}

        def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
            if job.extra_args_provider:
                job.extra_args_provider(parser)
            for action in parser._actions:  # a script may require a flag of ours, such as --save
                action.required &= action.dest not in self.edited
            return parser

        return dataclasses.replace(job, argv=self.words, args_defaults=defaults, extra_args_provider=add_flags)

    def has_users_layers(self, args: argparse.Namespace) -> bool:
        return self.script is not None or names_custom_spec(args)

    def _clauses(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each flag, and its words."""
        starts = [index for index, word in enumerate(self.words) if _FLAG.match(word) or index == 0]
        for start, end in itertools.pairwise([*starts, len(self.words)]):
            yield self.words[start].split("=")[0], self.words[start:end]

    def _without_flags(self, flags: set[str]) -> "Launch":
        kept = (word for flag, words in self._clauses() if flag not in flags for word in words)
        return dataclasses.replace(self, words=tuple(kept))

    def changed(self, **values: Any) -> "Launch":
        """None, and the default of a switch, take an option out. An option that the script has replaced stays."""
        flags: set[str] = set()
        if script := self.script:
            values = {name: value for name, value in values.items() if name not in script.replaced_options}
            flags.update(flag for own in script.own_flags if own.dest in values for flag in own.option_strings)
        rest = self._without_flags(flags | {flag for name in values for flag in flags_of(_FIELDS[name])})
        added = (word for name, value in values.items() for word in _words(name, value))
        edited = self.edited.union(values if script else ())
        return dataclasses.replace(self, words=(*rest.words, *added), edited=edited)

    def without(self, *names: str) -> "Launch":
        return self.changed(**dict.fromkeys(names))

    def on(self, world_size: int) -> "Launch":
        return dataclasses.replace(self, world_size=world_size)

    def with_providers(self, **providers: Any) -> "Launch":
        """With some of the script's functions replaced, by the names that `Job` has for them."""
        assert self.script is not None
        job = dataclasses.replace(self.script.job, **providers)
        return dataclasses.replace(self, script=dataclasses.replace(self.script, job=job))

    def parsed(self) -> argparse.Namespace:
        job = self.job
        return our_view(parse_args(job.extra_args_provider, job.args_defaults, job.argv))

    def completed(self) -> tuple["Launch", list[str]]:
        """Fills in the flags that training needs and `plan` and `verify` do not. Also returns those flags."""
        try:
            args = self.parsed()
        except ConfigError as error:
            raise self._with_broken_rules(error) from None
        missing = {name: value for name, value in _STAND_INS.items() if getattr(args, name) is None}
        if args.train_samples:
            missing.pop("train_iters", None)
        if not (args.mock_data or any(getattr(args, name) for name in _DATA_PATHS)):
            missing["data_path"] = ["DATA"]
        if args.split is None and (args.data_path or "data_path" in missing):
            missing["split"] = "1,0,0"
        return self.changed(**missing), [flag_of(name) for name in missing]

    def checked(self) -> argparse.Namespace:
        """The settings that a run would have. Raises one error with all that is wrong."""
        args = self.parsed()
        validate = functools.partial(validate_args, world_size=self.world_size or _fewest_ranks(args))
        raise_config_problems(problems_of(args, validate, _check_blend, self.job.check))
        return args

    def _with_broken_rules(self, error: ConfigError) -> ConfigError:
        """Unknown flags stop the parser before the rules are checked, so look again without them."""
        unknown = set(re.findall(r"unknown flag (--[^\s;]+)", str(error)))
        try:
            if unknown & {flag for flag, _ in self._clauses()}:
                self._without_flags(unknown).completed()[0].checked()
        except ConfigError as later:
            return ConfigError(*dict.fromkeys([*error.problems, *later.problems]))
        return error

    def detached(self, vocab_size: int) -> "Launch":
        """The same model on generated tokens, reading and writing no file."""
        args = self.parsed()
        filled = {name: getattr(args, name) for name in getattr(args, "hugging_face_options", None) or ()}
        stored = fields_by_name(CheckpointFlags, LoraFlags).keys() - {"optimizer_selection"} | {"ref_model", "on_spike"}
        data = (*_DATA_PATHS, "data_cache_path", "split", *fields_by_name(TokenizerConfig))
        explicit = self.changed(**{name: value for name, value in filled.items() if name in _FIELDS})
        return explicit.without(*stored, *data, "tensorboard_dir").changed(
            mock_data=True, tokenizer_type="NullTokenizer", vocab_size=vocab_size - 1
        )


def _check_blend(args: argparse.Namespace) -> None:
    """The weights and the split, which training reads only as it opens the data."""
    blend, *per_split = (get_blend_from_list(getattr(args, name)) for name in _DATA_PATHS)
    BlendedMegatronDatasetConfig(0, 1, blend, per_split, args.split)


def _fewest_ranks(args: argparse.Namespace) -> int:
    tp = args.tensor_model_parallel_size
    experts = (args.expert_tensor_parallel_size or tp) * args.expert_model_parallel_size
    return max(math.lcm(tp * args.context_parallel_size, experts) * args.pipeline_model_parallel_size, 1)
