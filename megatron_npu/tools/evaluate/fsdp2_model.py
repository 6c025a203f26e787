"""A model of transformers in the FSDP2 engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.fsdp2.lora import stored_name
from megatron_npu.core.fsdp2.parallel_state import mesh_sizes
from megatron_npu.core.fsdp2.tensors import local
from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.core.runtime import collectives
from megatron_npu.tools.evaluate.model import LOGITS_AT_ONCE, Model, Rows
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from megatron_npu.training.engines.fsdp2.export import exported_dtypes
from megatron_npu.training.engines.fsdp2.model import engine_config
from megatron_npu.training.engines.fsdp2.model_record import ModelRecord
from megatron_npu.training.engines.fsdp2.state import Fsdp2State
from megatron_npu.training.flags import fsdp2 as keys
from megatron_npu.training.initialize import set_vocab_size
from megatron_npu.training.tasks.task import Task


def _settings(source: Source, model: keys.ModelSettings) -> keys.Settings:
    """The task brings the data, and nothing is saved, so those two keys are only there because they are required."""
    args = source.request.args
    parallel = keys.ParallelSettings(
        fsdp_size=source.request.flags.fsdp_size,
        tp_size=args.tensor_model_parallel_size,
        ep_size=args.expert_model_parallel_size,
        cp_size=args.context_parallel_size,
        param_dtype="bf16" if args.bf16 else "fp32",
    )
    kernels = keys.OptimizationSettings(use_fused_rmsnorm=args.use_fused_rmsnorm, use_flash_attn=args.use_flash_attn)
    return keys.Settings(
        model, keys.DataSettings(["unused"]), parallel, keys.TrainingSettings(output_dir="unused"), kernels
    )


class Fsdp2Model(Model):
    engine: Fsdp2Engine

    def __init__(self, source: Source, tokenizer: MegatronTokenizer, task: Task) -> None:
        args, pretrained = source.request.args, source.pretrained
        assert pretrained is not None
        settings = _settings(source, pretrained.keys)
        sizes = mesh_sizes(engine_config(settings), collectives.world().size)
        args.global_batch_size, args.eval_iters, args.lr = args.micro_batch_size * sizes["dp_fsdp"], 0, 0.0
        args.finetune = True  # so that raw data is read as for a new run
        set_vocab_size(args, tokenizer.vocab_size)
        layout = " ".join(f"{name.upper()}={sizes[name]}" for name in ("tp", "cp", "ep", "fsdp"))
        self._start(source, tokenizer, f"{layout} DP={sizes['dp_fsdp']}")
        self.engine = Fsdp2Engine(settings, args, pretrained, task)
        self._parallel = parallel = self.engine.parallel.eval()
        self.data_rank, self.data_size = parallel.data_rank, parallel.data_size
        self.reports = parallel.parallel_state.get_tp_rank() == 0
        if source.origin is not None:
            parallel.requires_grad_(False)  # so that no state of the optimizer is asked for
            self._load(Fsdp2State(self.engine, None), source)
            if stored := source.origin.common.get("model_record"):
                record = ModelRecord.from_state(stored)
                self._round_weights(exported_dtypes(pretrained.on_meta(), record), record.dtype)

    @torch.no_grad()
    def _round_weights(self, dtypes: dict[str, torch.dtype], of_adapters: torch.dtype) -> None:
        """A checkpoint has fp32 master weights. Rounding them as an export does gives both the same score."""
        for name, parameter in self._parallel.model.named_parameters():
            weight, key = local(parameter), stored_name(name)
            weight.copy_(weight.to(of_adapters if is_factor(key) else dtypes[key]))

    def logits(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        for batch in batches:
            tokens, wanted = map(device.to_device, batch)
            logits = self._parallel(input_ids=tokens).logits.flatten(0, 1)
            yield from (logits[part] for part in wanted.split(LOGITS_AT_ONCE) if len(part))

    def decoder(self, rows: int, length: int) -> Callable[[Tensor], Tensor | None]:
        cache: dict[str, Any] = {}
        unseen: list[Tensor] = []

        def decode(tokens: Tensor) -> Tensor:
            unseen.append(device.to_device(tokens))
            output = self._parallel(input_ids=torch.cat(unseen, 1), use_cache=True, **cache)
            # A model with another kind of cache reads its whole sequences again.
            if getattr(output, "past_key_values", None) is not None:
                cache["past_key_values"] = output.past_key_values
                unseen.clear()
            return output.logits[:, -1]

        return decode
