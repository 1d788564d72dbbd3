"""Who takes part in a comparison: the given models, and their networks from random weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from medloom.commands.configuration import Request
from medloom.commands.training_config import configure
from medloom.core.settings import Tree
from medloom.io.files import PathLike
from medloom.io.model_folder import ModelFolder
from medloom.methods.settings import RunConfig

SCRATCH = "scratch"


@dataclass(frozen=True)
class Candidate:
    name: str
    config: RunConfig
    init: ModelFolder | None
    baseline: str
    """The name of the same network from random weights."""

    def changed(self, changes: Tree) -> "Candidate":
        return replace(self, config=self.config.changed(changes))


def candidates_for(
    models: Mapping[str, ModelFolder], recipe: PathLike, chosen: Mapping[str, Any]
) -> list[Candidate]:
    """Each baseline, then its models. Models of one network and preparation share a baseline."""
    groups: list[list[Candidate]] = []
    for name, model in models.items():
        config, _ = configure(Request.read(recipe, {**chosen, "init": name}), model)
        bare = config.changed({"init": None})
        group = next((own for own in groups if own[0].config == bare), None)
        if group is None:
            baseline = f"{SCRATCH} ({name})" if groups else SCRATCH
            groups.append(group := [Candidate(baseline, bare, None, baseline)])
        group.append(
            Candidate(f"./{name}" if name == SCRATCH else name, config, model, group[0].name)
        )
    return [own for group in groups for own in group]
