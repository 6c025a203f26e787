"""`megatron-npu generate`: continue a prompt, or chat, with a checkpoint or a Hugging Face folder, in one process."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megatron_npu.core import InferenceParams, device
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.dist_checkpointing import nesting
from megatron_npu.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.model_parallel_config import ModelParallelConfig
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.errors import ConfigError, DataError, raise_config_problems
from megatron_npu.options import REQUIRED, FlagParser, from_flags, option, options_of, value_problems
from megatron_npu.tools import chat
from megatron_npu.tools.convert import find_checkpoint, flags_of_folder
from megatron_npu.training import hugging_face
from megatron_npu.training.arguments import parse_args
from megatron_npu.training.flags.layer_spec import names_custom_spec
from megatron_npu.training.gpt import build_gpt
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.stored import StoredModel
from megatron_npu.training.hugging_face.tensors import check_shapes
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer

# What belongs to a run's layout or to training, and goes back to its default.
_TRAINING_ONLY = {
    *(field.name for field in dataclasses.fields(ModelParallelConfig)),
    *(field.name for field, spec in options_of(FeatureConfig) if spec.level or spec.inert),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage", "num_layer_list"),
    *("use_multiparameter_pipeline_model_parallel", "pipeline_tensor_shapes", "moe_tp_extend_ep"),
    *("moe_token_dispatcher_type", "moe_shared_expert_overlap"),
    *("moe_expert_capacity_factor", "moe_pad_expert_input_to_capacity", "moe_input_jitter_eps"),
    *("o2_gradient", "o2_optimizer", "fix_router"),
}
# What else in a generation config makes transformers choose other tokens, and the value with which it does not.
_OTHER_RULES = {"num_beams": 1, "typical_p": 1} | dict.fromkeys(
    (
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "min_p", "bad_words_ids", "sequence_bias"),
        *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "stop_strings"),
    )
)


@dataclasses.dataclass
class GenerateFlags:
    load: str = option(
        REQUIRED, "A run's --save folder, one iter_ folder in that, or a Hugging Face folder.", path=True
    )
    prompt: str | None = option(None, "The text to continue, or with --chat the first message.")
    max_new_tokens: int = option(128, "Stop after this many tokens, if no end token comes first.", least=0)
    temperature: float = option(0.7, "Divides the logits; 0 is --greedy.", least=0)
    top_k: int = option(50, "Draw from this many likeliest tokens; 0 is all.", least=0)
    top_p: float = option(0.95, "Of those, draw from the fewest that hold this probability.", above=0, most=1)
    greedy: bool = option(False, "Always take the likeliest token.")
    seed: int = option(1234, "Seeds the draws.", least=0, most=2**63 - 1)
    ema: bool = option(False, "Use the moving average of the weights.")
    spec: list[str] | None = option(None, "The run's own --spec, if it had one. Giving it allows that code to run.")
    repetition_penalty: float | None = option(None, "Weakens tokens that have occurred. Default: the model's.", above=0)
    lora_base: str | None = option(None, "Where the base of a checkpoint of adapters is, if it has moved.", path=True)


def _penalised(logits: Tensor, seen: list[int], penalty: float | None) -> Tensor:
    if penalty in (None, 1):
        return logits
    logits, tokens = logits.float(), torch.tensor(seen, device=logits.device)
    return logits.index_put(
        (tokens,), torch.where(logits[tokens] < 0, logits[tokens] * penalty, logits[tokens] / penalty)
    )


def choose_token(logits: Tensor, flags: GenerateFlags, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise DataError("the model's logits are not finite; use an earlier checkpoint")
    if flags.greedy or flags.temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.cpu().double().topk(min(flags.top_k or len(logits), len(logits)))
    probs = ((best - best[0]) / flags.temperature).softmax(0)
    kept = probs * (probs.cumsum(0) - probs < flags.top_p)
    return int(tokens[torch.multinomial(kept, 1, generator=generator)])


def next_token(
    logits: Tensor, seen: list[int], flags: GenerateFlags, vocab_size: int, generator: torch.Generator
) -> int:
    return choose_token(_penalised(logits, seen, flags.repetition_penalty)[:vocab_size], flags, generator)


@torch.no_grad()
def continue_tokens(
    model: GPTModel, prompt: list[int], flags: GenerateFlags, vocab_size: int, ends: Container[int] = ()
) -> Iterator[int]:
    """The new tokens, without the end token. Ids from `vocab_size` on only pad the embedding, and are never chosen."""
    count = flags.max_new_tokens
    if model.position_embedding_type == "learned_absolute":
        if (room := model.max_sequence_length + 1 - len(prompt)) < 1:
            raise ConfigError(f"--prompt has {len(prompt)} tokens; shorten it to {model.max_sequence_length} or fewer")
        if room < count:
            print(f"the model has positions for only {room} new tokens", file=sys.stderr)
            count = room
    cache, generator = InferenceParams(1, len(prompt) + count), torch.Generator().manual_seed(flags.seed)
    unseen, seen = prompt, list(prompt)
    for _ in range(count):
        tokens = torch.tensor([unseen], device=device.current_device())
        positions = torch.arange(len(unseen), device=tokens.device)[None] + cache.sequence_len_offset
        logits = model(tokens, positions, None, inference_context=cache)
        cache.sequence_len_offset += len(unseen)
        if (token := next_token(logits[0, -1], seen, flags, vocab_size, generator)) in ends:
            return
        yield token
        unseen = [token]
        seen.append(token)


def _build(args: argparse.Namespace, dtype: torch.dtype) -> GPTModel:
    """The model of `args` on one device. A CPU computes in float32, which is its fastest."""
    values = vars(parse_args(argv=[])) | {k: v for k, v in vars(args).items() if k not in _TRAINING_ONLY}
    values.update(perform_initialization=False, gradient_accumulation_fusion=False, mtp_num_layers=None)
    values.update(params_dtype=torch.float32 if device.device_type() == "cpu" else dtype)
    return build_gpt(argparse.Namespace(**values)).to(device.current_device()).eval()


def load_stored(stored: StoredModel) -> GPTModel:
    model = _build(stored.args, stored.dtype)
    state = model.sharded_state_dict()
    weights = [leaf for leaf in nesting.leaves(state) if isinstance(leaf, ShardedTensor | ShardedTensorFactory)]
    failure = f"{stored.folder} does not hold the standard GPT model of its flags"
    built = dict.fromkeys((leaf.key for leaf in weights), ())
    needed = (key for key in stored.weights if not key.startswith("mtp."))
    check_shapes(dict.fromkeys(needed, ()), built, failure, "Generate with the program that built the model.")
    stored.load_into(state)
    return model


def load_folder(args: argparse.Namespace) -> GPTModel:
    model = _build(args, torch.bfloat16)
    hugging_face.load_weights([model], args.load, argparse.Namespace(**vars(args) | {"mtp_num_layers": None}))
    return model


def stored_tokenizer(
    args: argparse.Namespace, files: Mapping[str, bytes], typed: argparse.Namespace
) -> MegatronTokenizer:
    """That of a model's flags and files, with the changes that the `typed` flags make."""
    fields = [field for field, _ in options_of(TokenizerConfig)]
    changes = {field.name: value for field in fields if (value := getattr(typed, field.name)) != field.default}
    # Only the person who runs this command can allow a tokenizer's code to run.
    values = vars(args) | {"trust_remote_code": False}
    if changes.keys().isdisjoint(("tokenizer_model", "tokenizer_name_or_path")):
        return assets.carried_tokenizer(argparse.Namespace(**values | changes), files)
    values.update(tokenizer_model=None, tokenizer_name_or_path=None)
    return build_tokenizer(argparse.Namespace(**values | changes))


def follow_generation_config(flags: GenerateFlags, files: Mapping[str, bytes]) -> list[int]:
    """Returns the model's end tokens. As in transformers, config.json counts where there is no generation config."""
    name = assets.GENERATION_CONFIG if assets.GENERATION_CONFIG in files else assets.CONFIG
    config = assets.json_object(files, name)
    if flags.repetition_penalty is None and (penalty := config.get("repetition_penalty")) is not None:
        if not (isinstance(penalty, int | float) and penalty > 0):
            raise DataError(f"the model's {name} has repetition_penalty {penalty!r:.40}; make it a number above 0")
        flags.repetition_penalty = penalty
    if unused := [key for key, neutral in _OTHER_RULES.items() if config.get(key) and config[key] != neutral]:
        print(f"warning: {', '.join(unused)} of the model's {name} will not be applied", file=sys.stderr)
    return assets.end_tokens(config)


def _problems(flags: GenerateFlags, talk: chat.ChatFlags) -> Iterator[str]:
    yield from value_problems(flags)
    if flags.prompt is None and not talk.chat:
        yield "--prompt is required; give the text to continue, or use --chat"
    if talk.system is not None and not talk.chat:
        yield "--system is a message of a conversation; add --chat, or drop it"


def _checked(prompt: list[int], rows: int) -> list[int]:
    if not prompt:
        raise ConfigError("--prompt has no tokens; give some text to continue")
    if beyond := [token for token in prompt if not 0 <= token < rows]:
        raise DataError(f"the prompt has token {beyond[0]}, outside the model's vocabulary; check the tokenizer flags")
    return prompt


def _chat(
    model: GPTModel, tokenizer: MegatronTokenizer, flags: GenerateFlags, system: str | None, ends: list[int]
) -> None:
    def reply(prompt: list[int], most: int) -> Iterator[int]:
        own = dataclasses.replace(flags, max_new_tokens=most)
        return continue_tokens(model, _checked(prompt, model.vocab_size), own, tokenizer.vocab_size, ends)

    turns = chat.user_turns(flags.prompt)
    with contextlib.suppress(KeyboardInterrupt):
        chat.converse(tokenizer, reply, turns, system, model.max_sequence_length, flags.max_new_tokens)


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu generate", "Continue a prompt with a checkpoint or a Hugging Face model.")
    parser.add_options(GenerateFlags, "generation")
    parser.add_options(chat.ChatFlags, "conversation")
    parser.add_options(TokenizerConfig, "tokenizer, instead of the stored one")
    typed = parser.parse_flags(argv)
    flags, talk = from_flags(GenerateFlags, typed), from_flags(chat.ChatFlags, typed)
    raise_config_problems(_problems(flags, talk))

    stored = None
    if not hugging_face.is_hugging_face_folder(flags.load):
        stored = StoredModel(find_checkpoint(flags.load), flags.ema, flags.lora_base)
    elif flags.ema:
        raise ConfigError("--ema is for checkpoints, since a Hugging Face folder has one set of weights; drop it")
    args = stored.args if stored else flags_of_folder(flags.load)
    if names_custom_spec(args) and not flags.spec:  # a checkpoint must not choose code to run
        raise ConfigError(f"this model was trained with --spec {' '.join(args.spec)}; if you trust that, give it too")
    args.spec = flags.spec
    files = stored.files if stored else hugging_face.read_assets(flags.load)
    tokenizer = stored_tokenizer(args, files, typed)
    ends, text = follow_generation_config(flags, files), flags.prompt or ""
    if talk.chat:  # a turn often ends with the tokenizer's end token, which the config may not list
        ends = [*ends, chat.require_template(tokenizer).eos_token_id]
    else:
        prompt = _checked(list(tokenizer.tokenize(text)), args.padded_vocab_size)
    if stored and stored.is_from_run:  # whose documents ended with this one
        ends = [*ends, tokenizer.eod]
    model = load_stored(stored) if stored else load_folder(args)
    if talk.chat:
        _chat(model, tokenizer, flags, talk.system, ends)
        return
    new = list(continue_tokens(model, prompt, flags, tokenizer.vocab_size, ends))
    # Decoded after the prompt, since a token's text depends on what precedes it.
    whole, start = tokenizer.detokenize(prompt + new), tokenizer.detokenize(prompt)
    print(text + whole[len(start) :] if whole.startswith(start) else whole)
