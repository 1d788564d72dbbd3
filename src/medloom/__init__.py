"""Train medical-imaging foundation models on your own scans. For research, not clinical use.

The names in `__all__` and in `medloom.extend` are the public API; every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medloom.core.errors import RunStopped, UserError
from medloom.core.version import __version__

if TYPE_CHECKING:
    from medloom.commands.cache import cache
    from medloom.commands.compare import compare
    from medloom.commands.demo import demo
    from medloom.commands.embed import embed
    from medloom.commands.evaluate import evaluate
    from medloom.commands.export import export
    from medloom.commands.import_checkpoint import import_checkpoint
    from medloom.commands.inspect import inspect
    from medloom.commands.load import load
    from medloom.commands.predict import predict
    from medloom.commands.recipes import recipes
    from medloom.commands.train import train

__all__ = [
    "RunStopped",
    "UserError",
    "__version__",
    "cache",
    "compare",
    "demo",
    "embed",
    "evaluate",
    "export",
    "import_checkpoint",
    "inspect",
    "load",
    "predict",
    "recipes",
    "train",
]


def __getattr__(name: str) -> Any:
    # A verb is imported when it is first used, so that `--help` and `inspect` never load torch.
    if name not in __all__:
        raise AttributeError(f"module 'medloom' has no attribute {name!r}")
    from medloom.arguments import with_checked_arguments

    return with_checked_arguments(getattr(import_module(f"medloom.commands.{name}"), name))


def __dir__() -> list[str]:
    return __all__
