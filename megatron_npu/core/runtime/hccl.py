"""HCCL's own settings: its buffers, in MB, and its timeouts."""

import math
import os
import re
from collections.abc import Iterator
from datetime import timedelta

from megatron_npu.errors import ConfigError

BUFFERS_PER_COMMUNICATOR = 2  # one to send and one to receive
WORLD, LINKS = "world", "links"
_SMALL_MEGABYTES, _MOST_MEGABYTES = 16, 2**15
# MindSpeed's names for the groups, and the kinds of ours that carry the same traffic.
_KINDS: dict[str, tuple[str, ...]] = {
    **{"tp": ("tp",), "cp": ("cp",), "cp_ulysses": ("cp",), "pp": (LINKS,), "embd": ("embedding",)},
    **{"dp": ("dp", "dp-cp"), "dp_cp": ("dp-cp",), "dp_modulo_exp": ("edp",), "edp": ("edp",), "etp": ("etp",)},
    **{"exp": ("ep",), "ep": ("ep",), "tp_exp": ("etp-ep",), "tp_ep_mp": ("etp-ep",), "mp_exp": ("etp-ep-pp",)},
    **{
        "mp": ("tp-pp",),
        "tp_cp": ("tp-cp",),
        "tp_dp": ("tp-dp",),
        "tp_dp_cp": ("tp-dp-cp",),
        "default_group": (WORLD,),
    },
    **dict.fromkeys(("pp_new_stream", "cp2", "cp_ring", "cp_ring_intra", "cp_ring_intra_overlap"), ()),
    **dict.fromkeys(("nd1_dim1", "nd1_dim2", "nd2_dim1", "nd2_dim2", "ag_x_sd_rcv_overlap", "ag_y_sd_rcv_overlap"), ()),
}
# The default and the most, in seconds.
_TIMEOUTS = {"HCCL_CONNECT_TIMEOUT": (120, 7200), "HCCL_EXEC_TIMEOUT": (1836, 2**31 - 1)}
_LEAD_SECONDS = 120  # some devices round a timeout down to a multiple of 68
_set_by_us: dict[str, str] = {}


def _megabytes(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else default


def default_buffer() -> int:
    return _megabytes("HCCL_BUFFSIZE", 200) or 200


def small_buffer() -> int:
    return min(_SMALL_MEGABYTES, default_buffer())


def link_buffer() -> int:
    """The buffer of the communicator that torch_npu opens for sends between two ranks. 0 selects the group's own."""
    return _megabytes("P2P_HCCL_BUFFSIZE", 20) or default_buffer()


def set_link_buffer(megabytes: int) -> None:
    """Sets that buffer through the environment, because a group's `pg_options` do not apply to it."""
    os.environ["P2P_HCCL_BUFFSIZE"] = str(megabytes)


def _entries(text: str | None) -> Iterator[tuple[str, int]]:
    for entry in filter(str.strip, re.split("[;,]", text or "")):
        name, _, size = (part.strip() for part in entry.partition(":"))
        if name not in _KINDS:
            known = ", ".join(name for name, kinds in _KINDS.items() if kinds)
            raise ConfigError(f"--hccl-group-buffer names the group {name!r}; use {known}")
        if not (re.fullmatch("[0-9]{1,9}", size) and 1 <= int(size) <= _MOST_MEGABYTES):
            raise ConfigError(
                f"--hccl-group-buffer gives {name} the size {size!r}; give whole MB from 1 to {_MOST_MEGABYTES}, "
                'as in "dp:100;tp:300;exp:400"'
            )
        yield name, int(size)


def buffer_sizes(text: str | None) -> dict[str, int]:
    """Parses `--hccl-group-buffer` into a size for each kind of group. If two names set one kind, the larger wins."""
    by_size = sorted(dict(_entries(text)).items(), key=lambda entry: entry[1])
    return {kind: size for name, size in by_size for kind in _KINDS[name]}


def absent_groups(text: str | None) -> list[str]:
    """The names in a value of `--hccl-group-buffer` that match no group of ours."""
    return [name for name in dict(_entries(text)) if not _KINDS[name]]


def raise_timeouts(ours: timedelta) -> None:
    """Raises HCCL's timeouts above ours, whose message names the awaited transfer. The user's values are kept."""
    for variable, (default, most) in _TIMEOUTS.items():
        if (present := os.environ.get(variable)) and present != _set_by_us.get(variable):
            continue
        seconds = max(math.ceil(ours.total_seconds()) + _LEAD_SECONDS, int(present or default))
        os.environ[variable] = _set_by_us[variable] = str(min(seconds, most))
