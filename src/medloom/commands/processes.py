"""Commands that run in several processes, each of which goes through the whole command."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from medloom.core import ranks
from medloom.core.errors import UserError
from medloom.core.layout import ALONE_HINT, launcher_layout, layouts_for
from medloom.engine.launch import launch

P = ParamSpec("P")
R = TypeVar("R")


def on_all_devices(command: Callable[P, R]) -> Callable[P, R]:
    """Acts on the command's `devices` and `nodes`."""

    @wraps(command)
    def launched(*args: P.args, **kwargs: P.kwargs) -> R:
        given: dict[str, Any] = kwargs
        if ranks.world_size() == 1:
            layouts = layouts_for(given.get("devices"), given.get("nodes"))
            if layouts[0].world_size > 1:
                return launch(
                    partial(launched, *args, **kwargs), layouts, given.get("device", "auto")
                )
        require_same_call(args, kwargs)
        return command(*args, **kwargs)

    return launched


def require_same_call(*arguments: object) -> None:
    ranks.require_same(
        repr(arguments), f"the launcher's processes were given different commands. {ALONE_HINT}"
    )


def refuse_launcher(command: str) -> None:
    if (count := launcher_layout().world_size) > 1:
        raise UserError(f"{command} was started in {count} processes at once. Start it in one.")
