"""`timm:NAME`: timm's pretrained weights, as if they were a model folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from medloom.core.errors import UserError
from medloom.io.model_folder import COLOUR, GREY, TIMM, ModelFolder, ModelInfo
from medloom.networks.encoders.timm import timm_config

METHOD = "timm"


@dataclass(frozen=True)
class TimmModel(ModelFolder):
    @classmethod
    def named(cls, name: str) -> "TimmModel":
        import timm

        given = timm_config(name)
        if not given.has_weights:
            others = timm.list_pretrained(f"{given.architecture}.*")
            raise UserError(
                f"timm has no pretrained weights for {name}. "
                + (f"Try {TIMM}{others[0]}." if others else f"Use --set backbone.name={name}.")
            )
        channels, size, _ = given.input_size
        images = {"size": size, "channels": channels, "white": 255}
        info = ModelInfo(
            method=METHOD,
            recipe=METHOD,
            task="encoder",
            modalities=(GREY if channels == 1 else COLOUR,),
            bases=(given.hf_hub_id,) if given.hf_hub_id else (),
            settings={
                # With its tag, because timm's default weights may change.
                "backbone": {"name": ".".join(filter(None, (given.architecture, given.tag)))},
                "images": images | {"mean": list(given.mean), "std": list(given.std)},
            },
        )
        return cls(Path(TIMM + name), info)

    def weights(self) -> dict[str, Tensor]:
        return dict(self._downloaded)

    @cached_property
    def _downloaded(self) -> dict[str, Tensor]:
        import timm
        import torch

        name = self.info.settings["backbone"]["name"]
        try:
            with torch.random.fork_rng([]):
                backbone = timm.create_model(name, pretrained=True, num_classes=0)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"the weights of {self.path} cannot be fetched from the Hugging Face Hub: "
                f"{str(error).strip().splitlines()[0]}\nCheck the name and the connection. For a "
                "machine without one, fetch them elsewhere and copy the HF_HOME folder."
            ) from None
        return {f"encoder.{key}": weight for key, weight in backbone.state_dict().items()}
