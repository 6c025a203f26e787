"""An evaluation: on the engine's next samples, or on fixed ones of each corpus."""

import dataclasses
import math

from megatron_npu.training.data.samples import Samples
from megatron_npu.training.engines.engine import Engine


@dataclasses.dataclass(frozen=True)
class Scores:
    """At least on the last rank."""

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


def score_corpora(engine: Engine, samples: Samples, most: int) -> Scores:
    """Each corpus gets an equal part of `most` samples. The losses of all are their mean by the blend's weights."""
    share, by_corpus, losses = math.ceil(most / len(samples.corpora)), {}, dict[str, float]()
    total = sum(corpus.weight for corpus in samples.corpora)
    for name, dataset, weight in samples.corpora:
        by_corpus[name] = engine.score(Samples(dataset), min(len(dataset), share))
        for key, value in by_corpus[name].items():
            losses[key] = losses.get(key, 0) + value * weight / total
    return Scores(losses, by_corpus)
