"""A ranking of layouts as JSON, with the reasons for its order, and that JSON as text."""

import textwrap
from typing import Any

from megatron_npu.tools.plan.headroom import Headroom
from megatron_npu.tools.plan.launch import Launch, layout_options
from megatron_npu.tools.plan.report import group_name, size_text
from megatron_npu.tools.plan.stages import bubble
from megatron_npu.tools.plan.step_time import ARITHMETIC, BUBBLE, crosses_nodes
from megatron_npu.tools.plan.suggest import Ranking, Suggestion

_TIE, _LEAST_SHARE = 0.01, 0.001  # of a step: a smaller lead is a tie, and a smaller part of a lead is no reason
_WIDTH = 118


def _entry(each: Suggestion, launch: Launch, headroom: Headroom, fastest: float) -> dict[str, Any]:
    options = layout_options(each.choice.layout) if each.is_given else each.choice.options()
    return {
        "flags": str(Launch().changed(**options)),
        "argv": list((launch if each.is_given else each.choice.applied_to(launch)).words),
        "is_given": each.is_given,
        "peak_bytes_per_rank": each.peak_bytes,
        "needed_bytes_per_rank": each.needed_bytes,
        "uneven_routing_bytes": each.routing_bytes,
        "spare_bytes": headroom.usable - each.loaded_bytes,
        "bubble": bubble(each.choice.schedule),
        "relative_step_time": each.seconds / fastest,
        "time_shares": {part: seconds / each.seconds for part, seconds in each.time_parts.items()},
    }


def _part_name(part: str, cheaper: Suggestion, dearer: Suggestion, node_size: int) -> str:
    """With the cause of the difference, where one stands out."""
    if part == BUBBLE:
        return "the pipeline's bubble"
    if part == ARITHMETIC:
        recomputes = dearer.choice.recomputes and not cheaper.choice.recomputes
        return "recompute" if recomputes else "the slowest stage's arithmetic"
    is_near, is_far = (crosses_nodes(each.choice.layout, part, node_size) for each in (cheaper, dearer))
    return f"{group_name(part)} traffic" + " between nodes" * (is_far and not is_near)


def _lead(first: Suggestion, rival: Suggestion, name: str, node_size: int) -> str:
    saved = {
        part: (rival.time_parts.get(part, 0) - first.time_parts.get(part, 0)) / rival.seconds
        for part in rival.time_parts | first.time_parts
    }
    parts = [part for part in sorted(saved, key=lambda part: -abs(saved[part])) if abs(saved[part]) >= _LEAST_SHARE]
    gains = [f"{saved[p]:.1%} on {_part_name(p, first, rival, node_size)}" for p in parts if saved[p] > 0]
    costs = [f"{-saved[p]:.1%} on {_part_name(p, rival, first, node_size)}" for p in parts if saved[p] < 0]
    text = f"Its step is {sum(saved.values()):.1%} shorter than that of {name}: it saves {', '.join(gains)}"
    return text + (f", and loses {', '.join(costs)}." if costs else ".")


def _reason(ranking: Ranking, node_size: int) -> str | None:
    """The first against the user's own layout if that is clearly slower, or else against the next one that is."""
    if not ranking.best:
        return None
    first, others = ranking.best[0], list(enumerate(ranking.best[1:], 2))
    rivals = [("your layout", ranking.given), *((f"number {place}", each) for place, each in others)]
    slower = ((name, each) for name, each in rivals if each and each.seconds > first.seconds * (1 + _TIE))
    sentences = ["It is the fastest that leaves the headroom."]
    if rival := next(slower, None):
        sentences.append(_lead(first, rival[1], rival[0], node_size))
    if ties := [place for place, each in others if each.seconds <= first.seconds * (1 + _TIE)]:
        sentences.append(f"The first {ties[-1]} are within {_TIE:.0%}, so time them to choose.")
    return " ".join(sentences)


def describe_ranking(ranking: Ranking, launch: Launch, headroom: Headroom, node_size: int) -> dict[str, Any]:
    known = [each for each in (*ranking.best, ranking.given, ranking.passed_over) if each]

    def entry(each: Suggestion) -> dict[str, Any]:
        return _entry(each, launch, headroom, known[0].seconds)

    return {
        "headroom": {
            "percent": headroom.percent,
            "reserved_bytes": headroom.reserved,
            "routing_imbalance": headroom.routing_imbalance,
        },
        "suggestions": [entry(each) for each in ranking.best],
        "given_layout": ranking.given and entry(ranking.given) | {"place": ranking.given_place},
        "passed_over": ranking.passed_over and entry(ranking.passed_over),
        "why_first": _reason(ranking, node_size),
    }


def _figures(entry: dict[str, Any]) -> str:
    needs = size_text(entry["needed_bytes_per_rank"])
    if routing := entry["uneven_routing_bytes"]:
        needs += f" ({size_text(entry['needed_bytes_per_rank'] + routing)} with uneven routing)"
    return f"time x{entry['relative_step_time']:.2f}, needs {needs}, bubble {entry['bubble']:.1%}"


def _given_sentence(report: dict[str, Any]) -> str:
    if (given := report["given_layout"]) is None:
        return "Your layout is not ranked, as it breaks a rule."
    if not report["fits"]:
        return f"Your layout is not ranked, as it does not fit the device: {_figures(given)}."
    if given["spare_bytes"] < 0:
        return (
            f"Your layout is not ranked, as it lacks {size_text(-given['spare_bytes'])} of headroom: {_figures(given)}."
        )
    if given["place"] == 1:
        return "Your layout ranks first: keep it."
    return f"Your layout ranks {f'number {place}' if (place := given['place']) else 'far below'}: {_figures(given)}."


def advice_text(report: dict[str, Any]) -> str:
    memory, headroom = size_text(report["device_memory_bytes"]), report["headroom"]
    kept = f"{size_text(headroom['reserved_bytes'])} is" if headroom["reserved_bytes"] else "nothing is"
    notes = [
        f"Headroom: besides HCCL's buffers, {kept} kept for other communication buffers, workspaces and fragments "
        f"(--headroom-percent {headroom['percent']:g}). A layout must leave that free even when a rank's experts get "
        f"{headroom['routing_imbalance']:g} times their share of tokens (--routing-imbalance).",
        *([f"Why the first wins: {report['why_first']}"] if report["why_first"] else []),
        _given_sentence(report),
    ]
    if report["suggestions"]:
        lines = [
            f"Layouts that fit {memory} with headroom, the fastest first. Replace your layout and recompute flags with:"
        ]
    else:
        lines = textwrap.wrap(
            f"No layout of {report['world_size']} ranks fits {memory} with headroom. Use more ranks, a smaller "
            "--micro-batch-size, --swap-optimizer, --swap-attention or --loss-compute-mode chunk.",
            _WIDTH,
            break_on_hyphens=False,
        )
    for place, each in enumerate(report["suggestions"], 1):
        flags = "your layout: leave the flags as they are" if each["is_given"] else each["flags"]
        lines += [f"{place:3}. {_figures(each)}", f"     {flags}"]
    lines += ["", *(textwrap.fill(note, _WIDTH, subsequent_indent="  ", break_on_hyphens=False) for note in notes)]
    if tight := report["passed_over"]:
        lines += [f"Passed over, as it lacks {size_text(-tight['spare_bytes'])} of headroom: {_figures(tight)}"]
        lines += [f"     {tight['flags']}"]
    return "\n".join(lines)
