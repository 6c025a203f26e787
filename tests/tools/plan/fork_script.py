"""An entry script with the habits of real forks. Its `--habit` flags choose which it shows."""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

import torch

from megatron_npu.core import device, parallel_state
from megatron_npu.core.enums import ModelType
from megatron_npu.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from megatron_npu.training import get_args, gpt, pretrain

DEFAULTS = {"seq_length": 2048, "micro_batch_size": 1, "bf16": True, "tensor_model_parallel_size": 2}
DEFAULTS |= {"tokenizer_type": "GPT2BPETokenizer", "norm_epsilon": 1e-6}


def add_flags(parser):
    parser.add_argument("--habit", nargs="+", default=[])
    parser.add_argument("-r", "--lora-r", type=int, required=True, help="The width of each adapter.")
    parser.add_argument("--adapted-layers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--corpus")
    parser.add_argument("--save", required=True)
    parser.add_argument("--suggest", action=argparse.BooleanOptionalAction)
    parser.set_defaults(sequence_parallel=True, recompute_granularity="selective")
    return parser


class Adapted(torch.nn.Module):
    """Its weights come from torch's generator, and are made on a named device."""

    def __init__(self, norm, config):
        super().__init__()
        args, self.norm = get_args(), norm
        self.down = torch.nn.Linear(config.hidden_size, args.lora_r, bias=False, device=device.current_device())
        self.up = torch.nn.Linear(args.lora_r, config.hidden_size, bias=False)
        for weight in (self.down.weight, self.up.weight):
            weight.sequence_parallel = config.sequence_parallel
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.scale.sequence_parallel = config.sequence_parallel and "forgets" not in args.habit
        if "unequal-replicas" in args.habit:
            self.scale.data += parallel_state.get_tensor_model_parallel_rank()
        if "start-by-layout" in args.habit:
            self.scale.data /= config.tensor_model_parallel_size
        if "spread-by-layout" in args.habit:
            self.down.weight.data /= config.tensor_model_parallel_size
        if "reads-values" in args.habit:
            self.scale.item()

    def forward(self, x):
        x = self.norm(x)
        scale = 2 * self.scale - self.scale.detach() if "doubles" in get_args().habit else self.scale
        return x + scale * self.up(self.down(x))


def model_provider(pre_process=True, post_process=True):
    print("building the model")
    model = gpt.model_provider(pre_process, post_process)
    for layer in model.decoder.layers:
        if layer.layer_number in get_args().adapted_layers:
            layer.pre_mlp_layernorm = Adapted(layer.pre_mlp_layernorm, model.config)
    return model


def datasets_provider(sample_counts):
    if (corpus := get_args().corpus) is None:
        return gpt.datasets_provider(sample_counts)
    rows = [torch.tensor(row) for row in json.loads(Path(corpus).read_text())]
    return [[_sample(row) for row in rows] * sample_counts[0], None, None]


def _sample(row):
    positions = torch.arange(len(row) - 1)
    return {"tokens": row[:-1], "labels": row[1:], "position_ids": positions, "loss_mask": torch.ones(len(positions))}


def loss_func(batch, losses):
    """Two values, and no `lm loss` among the figures."""
    loss = 3 * (losses * batch.get("weights", 1)).mean()
    if "loss-by-layout" in get_args().habit:
        loss = loss * parallel_state.get_tensor_model_parallel_world_size()
    if "mean-of-means" in get_args().habit:
        group, mask = parallel_state.get_group("cp"), batch["loss_mask"]
        loss = reduce_from_tensor_model_parallel_region((losses * mask).sum() / mask.sum(), group) / group.size
    drift = (losses - losses.mean()).mean()  # zero, but for rounding
    return loss, {"weighted loss": loss.detach(), "drift": drift.detach()}


def forward_step(data_iterator, model):
    batch = gpt.get_batch(data_iterator)
    if "own-keys" in get_args().habit:
        batch["weights"] = batch["token_weights"]
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses, functools.partial(loss_func, batch)


if __name__ == "__main__":
    print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
    os.write(1, b"as a program that the script starts\n")
    sys.argv += ["--num-layers", "24"]
    try:
        job = datasets_provider, model_provider, ModelType.encoder_or_decoder, forward_step
        pretrain(*job, extra_args_provider=add_flags, args_defaults=DEFAULTS)
        print("trained")
    except Exception:
        sys.exit(7)
    finally:
        torch.distributed.destroy_process_group()
