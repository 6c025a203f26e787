"""What a checkpoint records about the run's original model folder: enough to recognise the model and export it."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from megatron_npu.core.dist_checkpointing.weight_files import DTYPE_CODES, DTYPE_OF_CODE
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.structure import layers_of
from megatron_npu.errors import CheckpointError
from megatron_npu.training.engines.fsdp2.model import Pretrained, config_like
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.tensors import Shape
from megatron_npu.training.tasks.file_task import FileTask
from megatron_npu.training.tasks.task import Task
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

# The names under which configs count their layers of multi-token prediction, which transformers does not build.
MTP_COUNTS = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")
# Keys that do not change what the weights compute, and so may be edited in the course of a run.
_FREE_KEYS = re.compile(
    r"_.*|transformers_.*|(torch_)?dtype|architectures|auto_map|use_cache|return_dict|output_(attentions|hidden_states|"
    r"router_logits)|.*loss_(coef|weight)|.*(dropout|pdrop|jitter).*|(bos|eos|pad)_token_id|initializer_range|"
    f"quantization_config|{MTP_COUNTS.pattern}"
)


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    folder: str
    files: dict[str, bytes]  # the config, the tokenizer and the like
    dtype: torch.dtype  # that the run computes in
    stored: dict[str, tuple[Shape, torch.dtype]]  # the folder's tensors; none for a run from scratch
    untrained: list[str]  # those of them that belong in an export, though the model that is trained lacks them
    weight_digests: list[str]  # of the weights that the run may be resumed under
    vocabulary_digest: str | None

    @classmethod
    def of(cls, pretrained: Pretrained, tokenizer: HuggingFaceTokenizer | None, dtype: torch.dtype) -> "ModelRecord":
        files, vocabulary, weights = assets.read_assets(pretrained.folder), None, pretrained.weights
        if tokenizer is not None:
            own = assets.read_tokenizer(pretrained.keys.tokenizer_name_or_path or pretrained.folder)
            files = assets.with_tokenizer(files, own, tokenizer.tokenizer.eos_token_id)
            tokens = json.dumps(tokenizer.tokenizer.get_vocab(), sort_keys=True)
            vocabulary = hashlib.sha256(tokens.encode()).hexdigest()
        if weights is None:
            return cls(str(pretrained.folder), files, dtype, {}, [], [], vocabulary)
        stored, untrained = _contents(weights), _untrained(weights, pretrained)
        return cls(str(pretrained.folder), files, dtype, stored, untrained, [weights.files.digest()], vocabulary)

    def tuned_by(self, task: Task) -> "ModelRecord":
        """With the chat template and the end tokens of the task's records."""
        if not isinstance(task, FileTask) or task.chat_format is None:
            return self
        return dataclasses.replace(self, files=assets.with_chat_format(self.files, task.chat_format, task.pairs))

    def state(self) -> dict[str, Any]:
        """The list of tensors is one string, which unpickles at once however long it is."""
        stored = {key: (shape, DTYPE_CODES[dtype]) for key, (shape, dtype) in self.stored.items()}
        return vars(self) | {"stored": json.dumps(stored)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "ModelRecord":
        stored = {
            key: (tuple(shape), DTYPE_OF_CODE[code]) for key, (shape, code) in json.loads(state["stored"]).items()
        }
        return cls(**{**state, "stored": stored})

    def differences(self, now: "ModelRecord", config: Any) -> Iterator[str]:
        """How the model of `now`, whose parsed config is `config`, differs from this one."""
        before = self.files[assets.CONFIG]
        if (kind := json.loads(before).get("model_type")) != json.loads(now.files[assets.CONFIG]).get("model_type"):
            yield f"model_type is {config.model_type}, and was {kind}"
            return
        # Both pass through transformers, so that spellings and defaults do not count.
        was, has = (dict(_settings(each.to_dict())) for each in (config_like(config, before), config))
        if not re.search("dynamic|longrope", str(has)):  # only such kinds of RoPE read the length
            was, has = ({k: v for k, v in each.items() if k[-1] != "max_position_embeddings"} for each in (was, has))
        for key in sorted(was.keys() | has.keys()):
            if has.get(key) != was.get(key):
                yield f"{'.'.join(key)} is {has.get(key)!r:.60}, and was {was.get(key)!r:.60}"
        if len({self.vocabulary_digest, now.vocabulary_digest} - {None}) > 1:
            yield "the tokenizer has another vocabulary"
        if not set(now.weight_digests) <= set(self.weight_digests):
            yield "its weights are not those that the run began with" + " at random" * (not self.weight_digests)

    def continued_as(self, now: "ModelRecord") -> "ModelRecord":
        """The record for a resumed run: this one's list of tensors, with the config, tokenizer and dtype of `now`."""
        files = now.files if now.vocabulary_digest else assets.with_tokenizer(now.files, self.files, None)
        return dataclasses.replace(
            self,
            files=files,
            dtype=now.dtype,
            weight_digests=sorted({*self.weight_digests, *now.weight_digests}),
            vocabulary_digest=now.vocabulary_digest or self.vocabulary_digest,
        )


def _settings(config: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in config.items():
        if _FREE_KEYS.fullmatch(str(key)):
            continue
        if isinstance(value, dict):
            yield from _settings(value, (*path, str(key)))
        else:
            yield (*path, str(key)), list(value) if isinstance(value, tuple) else value


def _contents(weights: StoredWeights) -> dict[str, tuple[Shape, torch.dtype]]:
    files = weights.files
    if unknown := [key for key in files.shapes if files.codes[key] not in DTYPE_OF_CODE]:
        raise CheckpointError(
            f"{unknown[0]} in {weights.folder} is of the type {files.codes[unknown[0]]}, which cannot be trained or "
            "exported. Use the model's bf16 or fp32 weights."
        )
    return {key: (shape, DTYPE_OF_CODE[files.codes[key]]) for key, shape in files.shapes.items()}


def _untrained(weights: StoredWeights, pretrained: Pretrained) -> list[str]:
    """All that the model does not read, such as a vision tower or MTP, but for layers that the config has cut off."""
    text, sources = pretrained.config.get_text_config(), weights.layout.sources
    layers = [name for name in layers_of(weights.layout.model) if re.search(r"\.[0-9]+$", name)]
    counts = (value for key, value in text.to_dict().items() if MTP_COUNTS.fullmatch(key) and isinstance(value, int))
    declared = len(layers) + max(counts, default=0)
    last = next(
        (key for name in sources if layers and name.startswith(f"{layers[-1]}.") for key in weights.layout.keys(name)),
        "",
    )
    stack = re.match(r"(.*?\.)[0-9]+\.", last)  # what the folder calls the list of layers

    def is_cut_off(key: str) -> bool:
        place = stack and re.match(rf"{re.escape(stack[1])}([0-9]+)\.", key)
        return bool(place and int(place[1]) >= declared and key in unexpected)

    unexpected = set(weights.layout.unexpected())
    return [key for key in weights.layout.unread if not is_cut_off(key)]
