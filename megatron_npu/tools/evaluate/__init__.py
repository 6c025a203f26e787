"""`megatron-npu evaluate`: the loss of a checkpoint or a Hugging Face folder, or its scores on benchmarks."""

import contextlib
import json
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from megatron_npu.core import parallel_state
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.failure import stopping_all_ranks, watching_other_ranks
from megatron_npu.core.runtime.job import join_job
from megatron_npu.errors import naming_options
from megatron_npu.tools.evaluate.benchmarks import run_benchmarks
from megatron_npu.tools.evaluate.flags import OPTION_NAMES, Request, read_flags
from megatron_npu.tools.evaluate.loss import score_data
from megatron_npu.tools.evaluate.sources import open_source
from megatron_npu.training.initialize import world_buffer
from megatron_npu.training.utils import print_rank_0


def main(argv: Sequence[str] | None = None) -> None:
    """A user's mistake on any rank ends every rank with a message and status 2."""
    owns_process_group = not dist.is_initialized()
    is_finished = False
    try:
        with stopping_all_ranks():
            args = (request := read_flags(argv)).args
            join_job(timedelta(minutes=args.distributed_timeout_minutes), args.local_rank, world_buffer(args))
            with watching_other_ranks():
                run(request)
        is_finished = True
    finally:
        # After a failure, leaving could wait for ranks that are stuck in a transfer.
        if owns_process_group and dist.is_initialized() and (is_finished or dist.get_world_size() == 1):
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()


def run(request: Request) -> None:
    """All ranks must call it, with a process group. Only the first prints, so that the JSON is the last line."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(naming_options(OPTION_NAMES))
        stack.enter_context(collectives.naming_lost_peers("a transfer between the ranks"))
        source = open_source(request, stack)
        text, results = (run_benchmarks if request.flags.tasks else score_data)(source)
        collectives.barrier("the other ranks to finish")
    print_rank_0(text)
    if request.flags.json:
        print_rank_0(json.dumps({**results, "load": str(source.folder)}))
