"""Keeps a program's own flags apart from options of the same name that we added after it was written.

The program finds its values in `args`. Our code reads `our_view(args)`, in which those options are at their defaults.
"""

import argparse
from collections.abc import Callable, Collection
from typing import Any


def add_own_flags(parser: argparse.ArgumentParser, provider: Callable[..., Any] | None, later: Collection[str]) -> None:
    """Calls the program's `provider`. Each `later` option whose flag or name it takes goes into `replaced_options`."""
    ours = {action.dest: action for action in parser._actions}
    defaults = {name: ours[name].default for name in later}
    if provider is not None:
        for container in (parser, *parser._action_groups):
            container.conflict_handler = "resolve"
        provider(parser)
    added = [action for action in parser._actions if action is not ours.get(action.dest)]
    taken = {action.dest for action in added}
    replaced = {name: x for name, x in defaults.items() if name in taken or not ours[name].option_strings}
    for action in (ours[name] for name in replaced):  # where only the name is taken, our flag must go too
        parser._handle_conflict_resolve(action, [(flag, action) for flag in action.option_strings])
    parser.set_defaults(replaced_options=replaced)
    vars(parser)["own_actions"] = added


def own_actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """The flags that the program has added to a parser."""
    return vars(parser)["own_actions"]


class _View(argparse.Namespace):
    def __getattribute__(self, name: str) -> Any:
        replaced = super().__getattribute__("__dict__").get("replaced_options", {})
        return replaced[name] if name in replaced else super().__getattribute__(name)


def our_view(args: argparse.Namespace) -> argparse.Namespace:
    """The view shares its values with `args`, so each sees what is set on the other. `vars` gives the program's."""
    if not getattr(args, "replaced_options", None):
        return args
    view = _View()
    view.__dict__ = vars(args)
    return view
