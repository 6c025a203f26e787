"""An evaluation: on the engine's next samples, or on fixed ones of each corpus."""

import dataclasses
import math

from megatron_npu.training.data.samples import Samples
from megatron_npu.training.engines.engine import Engine


@dataclasses.dataclass(frozen=True)
class Scores:
    """The mean losses of an evaluation. Only the last rank is sure to have them."""

    losses: dict[str, float]
    by_corpus: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


def evaluate(engine: Engine, split: str) -> Scores:
    """All ranks must call it."""
    args = engine.args
    if not args.eval_fixed_samples:
        return Scores(engine.evaluate(split))
    return score_corpora(engine, engine.datasets[split], args.eval_iters * args.global_batch_size)


def samples_per_corpus(samples: Samples, most: int) -> list[int]:
    """Each corpus gets an equal share of `most` samples, or all of its own samples if it has fewer."""
    share = math.ceil(most / len(samples.corpora))
    return [min(len(corpus.dataset), share) for corpus in samples.corpora]


def score_corpora(engine: Engine, samples: Samples, most: int) -> Scores:
    """The losses on the first samples of each corpus, and their mean weighted as in the blend."""
    by_corpus, losses = {}, dict[str, float]()
    total = sum(corpus.weight for corpus in samples.corpora)
    for (name, dataset, weight), count in zip(samples.corpora, samples_per_corpus(samples, most), strict=True):
        by_corpus[name] = engine.score(Samples(dataset), count)
        for key, value in by_corpus[name].items():
            losses[key] = losses.get(key, 0) + value * weight / total
    return Scores(losses, by_corpus)
