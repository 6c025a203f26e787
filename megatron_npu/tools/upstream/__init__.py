"""`megatron-npu upstream`: compare with a Megatron tree, or port a project that imports one."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_npu.options import FlagParser
from megatron_npu.tools.upstream.port import format_port, plan_port, write_port
from megatron_npu.tools.upstream.report import build_report, report_lines


def _parser() -> FlagParser:
    parser = FlagParser("megatron-npu upstream", "Compare with a Megatron tree, or port a project's imports.")
    actions = parser.add_subparsers(dest="action", required=True, metavar="{report,port}")
    report = actions.add_parser("report", help="compare our names, signatures and defaults with Megatron's")
    report.add_argument("path", type=Path, help="A Megatron checkout or installed package. It is read, never run.")
    report.add_argument("--since", type=Path, metavar="OLD_PATH", help="Say what upstream changed since this tree.")
    report.add_argument("--details", action="store_true", help="List every name after the summary.")
    report.add_argument("--only", action="append", metavar="MODULE", help="Only this module and those under it.")
    report.add_argument("--json", action="store_true", help="Print everything as JSON.")
    port = actions.add_parser("port", help="rewrite a project's imports from megatron to megatron_npu")
    port.add_argument("path", type=Path, help="The project's folder, or one file.")
    port.add_argument("--write", action="store_true", help="Change the files. Without it, only the diff is shown.")
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_flags(argv)
    if args.action == "report":
        report = build_report(args.path, args.since, args.only or ())
        text = json.dumps(report, indent=1) if args.json else "\n".join(report_lines(report, args.details))
    else:
        port = plan_port(args.path.expanduser())
        if args.write:
            write_port(port)
        text = format_port(port, args.write)
    # The diff quotes users' files, whatever the terminal's encoding.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
