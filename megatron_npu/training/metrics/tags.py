"""The names under which TensorBoard and Weights & Biases get a record's figures: ours, and Megatron's."""

from megatron_npu.training.metrics.record import Record

BY_SAMPLES = " vs samples"
_MEGATRON_TAGS = {
    "learning rate": "learning-rate",
    "global batch size": "batch-size",
    "loss scale": "loss-scale",
    "grad norm": "grad-norm",
    "num zeros": "num-zeros",
    "params norm": "params-norm",
    "world size": "world-size",
}
_SECTIONS = ("moe/", " validation/", " test/")


def by_step(record: Record) -> dict[str, float]:
    figures = record.figures
    tags = {_plain(name): value for name, value in figures.items()}
    tags |= {tag: figures[name] for name, tag in _MEGATRON_TAGS.items() if name in figures}
    if (milliseconds := figures.get("elapsed time per iteration (ms)")) is not None:
        tags["iteration-time"] = milliseconds / 1000
    if "TFLOP/s per device" in figures:
        tags["throughput"] = figures["TFLOP/s per device"]
    return tags


def by_samples(record: Record) -> dict[str, float]:
    """Megatron draws these a second time, over the samples consumed."""
    wanted = (name for name in record.figures if name in _MEGATRON_TAGS or ("loss" in name and "/" not in name))
    return {_MEGATRON_TAGS.get(name, name) + BY_SAMPLES: record.figures[name] for name in wanted}


def _plain(name: str) -> str:
    """In a tag, a slash starts a section, so other slashes are spelled out."""
    return name if any(section in name for section in _SECTIONS) else name.replace("/", " per ")
