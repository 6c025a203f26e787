"""`evaluate --tasks`: finds the tasks of lm-evaluation-harness, runs them, and reports their scores."""

import contextlib
import functools
import importlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, DataError, UserError
from megatron_npu.options import misspelt
from megatron_npu.tools import chat
from megatron_npu.tools.evaluate.coordinator import Coordinator
from megatron_npu.tools.evaluate.flags import EvaluateFlags
from megatron_npu.tools.evaluate.loading import load_model
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.training.tasks.task import Task

_ROWS = 8  # in a micro-batch, by default
_SEED, _FEWSHOT_SEED = 0, 1234  # the harness's own, so that the prompts are those that it would make
_REPORTED = ("results", "groups", "versions", "n-shot", "n-samples", "higher_is_better")


class _NoData(Task):
    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        return None, None, None


@contextlib.contextmanager
def _explaining(action: str, is_our_error: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Turn the harness's errors into a DataError: bad task files and data can make it raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_our_error():
            raise
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        raise DataError(f"lm-evaluation-harness cannot {action} ({cause}); check the task's file and data") from error


def _task_manager(flags: EvaluateFlags, names: list[str]) -> Any:
    try:
        from lm_eval.tasks import TaskManager

        import megatron_npu.tools.evaluate.harness  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            f"--tasks needs lm-evaluation-harness ({error}); run: pip install 'megatron-npu[eval]'"
        ) from None
    settings: Any = importlib.import_module("datasets.config")
    settings.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each use over the network, even of local files
    if absent := [path for path in flags.include_path or () if not Path(path).is_dir()]:
        raise ConfigError(f"--include-path {absent[0]} is no folder; give the folder that holds the YAML files")
    own = TaskManager(include_path=flags.include_path, include_defaults=False)
    # Reading the thousands of built-in tasks takes seconds. A group may have some of them as members.
    return own if set(names) <= set(own.all_subtasks) else TaskManager(include_path=flags.include_path)


def load_tasks(flags: EvaluateFlags) -> dict[str, Any]:
    names = [name.strip() for word in flags.tasks or () for name in word.split(",") if name.strip()]
    if not names:
        raise ConfigError("--tasks is empty; name a task")
    with _explaining("load the tasks"):
        manager, chosen = _task_manager(flags, names), list[str]()
        for name in names:
            if not (matches := manager.match_tasks([name]) or [name] * Path(name).is_file()):
                meant = misspelt(name, manager.all_tasks)
                fix = (
                    f"did you mean {meant}?"
                    if meant
                    else "give its folder as --include-path, or see `lm-eval ls tasks`"
                )
                raise ConfigError(f"--tasks names {name!r}, which is no task; {fix}")
            chosen += matches
        random.seed(_SEED)
        loaded = manager.load(list(dict.fromkeys(chosen)))
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not flags.confirm_run_unsafe_code:
            raise ConfigError(f"{name} runs the code that the model writes; to allow it, add --confirm-run-unsafe-code")
        own = task.get_config("num_fewshot")
        if own == 0 and flags.num_fewshot:
            print(f"note: {name} sets num_fewshot to 0, and so gets no examples", flush=True)
        task.set_config(
            key="num_fewshot", value=(own or 0) if flags.num_fewshot is None or own == 0 else flags.num_fewshot
        )
        task.set_fewshot_seed(seed=_FEWSHOT_SEED)
    return loaded


def _run(
    coordinator: Coordinator, source: Source, tokenizer: MegatronTokenizer, tasks: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    from lm_eval import evaluator, utils

    from megatron_npu.tools.evaluate.harness import HarnessModel

    flags = source.request.flags
    random.seed(_SEED)
    with _explaining("run the tasks", lambda: coordinator.is_computing):
        results = evaluator.evaluate(
            lm=HarnessModel(coordinator, source, tokenizer),
            task_dict=tasks,
            limit=flags.limit,
            log_samples=False,
            system_instruction=flags.system_instruction,
            apply_chat_template=flags.apply_chat_template,
            fewshot_as_multiturn=flags.apply_chat_template,
            confirm_run_unsafe_code=flags.confirm_run_unsafe_code,
        )
        table = utils.make_table(results).rstrip()
    text = json.dumps({key: results[key] for key in _REPORTED if key in results}, default=utils.handle_non_serializable)
    # JSON has no infinity, so such a figure becomes a string, as in the metrics file.
    return table, json.loads(text, parse_constant=lambda name: str(float(name)))


def run_benchmarks(source: Source) -> tuple[str, dict[str, Any]]:
    """On the first rank, the results as a table and for JSON. All ranks must call it."""
    flags, args, tasks = source.request.flags, source.request.args, {}
    args.micro_batch_size = args.micro_batch_size or _ROWS
    with fail_together():
        tokenizer = source.tokenizer()
        if flags.apply_chat_template:
            chat.require_template(tokenizer, "--apply-chat-template")
        if ranks.rank() == 0:
            tasks = load_tasks(flags)
    model = load_model(source, tokenizer, _NoData())
    coordinator = Coordinator(model, tokenizer.vocab_size, functools.partial(chat.plain_text, tokenizer))
    return coordinator.lead(functools.partial(_run, coordinator, source, tokenizer, tasks)) or ("", {})
