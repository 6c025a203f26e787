"""Teaches a tiny Mixture-of-Experts model to write digits in reverse order, with GRPO and nothing but a reward.

    torchrun --nproc-per-node 2 examples/grpo.py

The two ranks each hold half of the experts. A transformers model on each rank stands in for an inference engine.
docs/guides/library.md goes through the steps.
"""

import argparse
import functools
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig

from megatron_npu import library

DIGITS, LENGTH = 8, 3  # a prompt is LENGTH digits below DIGITS, and then the token DIGITS, which stands for "="
PROMPTS, GROUP = 16, 8  # for each rank and step: the prompts, and the answers that are sampled for each prompt
CLIP, ENTROPY_BONUS = 0.2, 0.05


def write_config(folder: Path) -> None:
    Qwen3MoeConfig(
        vocab_size=DIGITS + 1,
        num_hidden_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        rope_theta=10.0,
    ).save_pretrained(folder)


def split_prompts() -> tuple[Tensor, Tensor]:
    """All possible prompts: those to train on, and an eighth that training never sees."""
    digits = torch.cartesian_prod(*[torch.arange(DIGITS)] * LENGTH)
    digits = digits[torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))]
    prompts = torch.nn.functional.pad(digits, (0, 1), value=DIGITS)
    return prompts[len(prompts) // 8 :], prompts[: len(prompts) // 8]


def rewards_of(sequences: Tensor) -> Tensor:
    """The share of the answer's digits that are right."""
    return (sequences[:, -LENGTH:] == sequences[:, :LENGTH].flip(1)).float().mean(1)


@torch.no_grad()
def generate(engine: PreTrainedModel, prompts: Tensor, greedy: bool = False) -> Tensor:
    sequences = prompts.to(engine.device)
    for _ in range(LENGTH):
        logits = engine(sequences, logits_to_keep=1, use_cache=False).logits[:, -1].float()
        chosen = logits.argmax(1, keepdim=True) if greedy else torch.multinomial(logits.softmax(1), 1)
        sequences = torch.cat([sequences, chosen], 1)
    return sequences


@torch.no_grad()
def send_weights(policy: list, engine: PreTrainedModel) -> None:
    """One tensor at a time, so that no rank ever holds a second copy of the model."""
    weights = engine.state_dict()
    for name, tensor in library.stream_weights(policy, max_bytes=2**20, in_memory_names=True):
        weights[name].copy_(tensor)


def grpo_loss(old_log_probs: Tensor, advantages: Tensor, batch: library.Scores) -> Tensor:
    """This micro-batch's part of the mean over all tokens of all ranks."""
    ratio = (torch.stack(batch.log_probs) - old_log_probs[batch.indices]).exp()
    advantage = advantages[batch.indices, None]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -(gain + ENTROPY_BONUS * torch.stack(batch.entropy)).sum() / batch.total_tokens


def mean_over_ranks(values: Tensor) -> float:
    dist.all_reduce(total := values.mean())
    return total.item() / dist.get_world_size()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("outputs/grpo"), help="gets config/ and trained/")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0, help="for the choice of prompts and for sampling")
    args = parser.parse_args()
    if (args.output / "trained").exists():
        parser.error(f"{args.output / 'trained'} exists already; delete it, or give another --output")

    library.initialize(expert_model_parallel_size=2)
    if dist.get_rank() == 0:
        write_config(args.output / "config")
    dist.barrier()
    # For a real model, give its Hugging Face folder and leave out `load=False`.
    policy = library.build_model(args.output / "config", load=False, init_method_std=0.1)
    optimizer = library.build_optimizer(policy, lr=1e-3, adam_beta2=0.95, weight_decay=0.0)
    device = next(policy[0].parameters()).device
    engine = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.output / "config")).to(device).eval()
    torch.manual_seed(args.seed * dist.get_world_size() + dist.get_rank())
    training_prompts, held_out = split_prompts()

    def solved() -> str:
        send_weights(policy, engine)
        share = (rewards_of(generate(engine, held_out, greedy=True)) == 1).float().mean()
        return f"{share:.0%} of {len(held_out)} held-out prompts are answered exactly"

    say(f"before training, {solved()}")
    for step in range(1, args.steps + 1):
        # The rollout. The trainer leaves the device, whose memory an inference engine needs for its cache.
        library.offload(policy, optimizer, weights=False, discard_gradients=True)
        send_weights(policy, engine)
        library.offload(policy)
        prompts = training_prompts[torch.randint(len(training_prompts), (PROMPTS,))]
        sequences = generate(engine, prompts.repeat_interleave(GROUP, 0))
        library.restore(policy, optimizer)

        # An answer's advantage compares its reward with those of the other answers to the same prompt.
        rewards = rewards_of(sequences).view(PROMPTS, GROUP)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
        old = library.token_log_probs(policy, sequences, prompt_lengths=LENGTH + 1)
        loss = functools.partial(grpo_loss, torch.stack(old.log_probs), advantages)
        for _ in range(2):
            library.compute_gradients(policy, sequences, LENGTH + 1, loss)
            optimizer.step()

        if step == 1 or step % 10 == 0:
            reward, entropy = mean_over_ranks(rewards), mean_over_ranks(torch.cat(old.entropy))
            say(f"step {step:3}: reward {reward:.3f}, entropy {entropy:.3f}")

    say(f"after training, {solved()}")
    library.save_weights(policy, args.output / "trained")
    say(f"the model is in {args.output / 'trained'}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
