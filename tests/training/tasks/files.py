"""Files of records and pairs, the tokens that they must give, and the first step of `fsdp2` on them."""

import random
from unittest import mock

import torch

from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from tests.launcher import run_on_ranks
from tests.training.commands import logged_steps
from tests.training.data.chats import write_lines
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.tasks.records import Record

RUN = """--seq-length 24 --micro-batch-size 2 --global-batch-size 4 --lr 1e-2 --lr-decay-style constant --adam-eps 1e-3
    --log-interval 1 --eval-iters 0 --split 100,0,0 --moe-token-dispatcher-type alltoall"""
IDS = {word: number for number, word in enumerate(fsdp2.SPECIALS + fsdp2.WORDS)}


def texts(keys, count, seed=0):
    draw = random.Random(seed)
    return [{key: " ".join(draw.choices(fsdp2.WORDS, k=draw.randint(1, 6))) for key in keys} for _ in range(count)]


def write_pairs(path, count=4, seed=0):
    write_lines(path, pairs := texts(("prompt", "chosen", "rejected"), count, seed))
    return pairs


def record_of(prompt, answer):
    """Under the template of `word_tokenizer`."""
    words = f"<s> <user> {prompt} <end> <assistant> {answer} <end>".split()
    return Record(torch.tensor([IDS[word] for word in words]), len(answer.split()) + 1)


def _fsdp2_step(flags):
    update, gradients = Fsdp2Engine.update, {}

    def recording(engine, *limits):
        trained = ((name, x) for name, x in engine.parallel.model.named_parameters() if x.requires_grad)
        gradients.update({name: x.grad.full_tensor().clone() for name, x in trained})
        return update(engine, *limits)

    with mock.patch.object(Fsdp2Engine, "update", recording):
        return fsdp2._train(flags), gradients


def fsdp2_step_on(ranks, model, data, flags):
    """The logged figures, and the whole gradients under transformers' names."""
    keys = f"""{fsdp2.BASE} --model.model_name_or_path {model} --data.dataset {data} --training.max_steps 1
        --training.output_dir {data.parent}/out --training.save_hf_weights false --training.disable_shuffling {flags}"""
    log, gradients = run_on_ranks(ranks, _fsdp2_step, keys)[-1]
    assert isinstance(log, str), log
    return logged_steps(log)[1], gradients
