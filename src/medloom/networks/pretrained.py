"""Other libraries' pretrained models, presented as model folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.data.preprocessing.resize import Resize
from medloom.io import hub
from medloom.io.files import PathLike
from medloom.io.model_folder import COLOUR, GREY, TIMM, ModelFolder, ModelInfo
from medloom.networks.encoders.timm import TimmEncoder, timm_config

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")
_BESIDE_A_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class Base(ModelFolder):
    """The pretrained model that a recipe's setting `base` names."""

    read_weights: Callable[[], dict[str, Tensor]]
    """Under medloom's keys. They are read when needed, so that a job stays small to send."""
    tokenizer_json: str

    def weights(self) -> dict[str, Tensor]:
        return self.read_weights()

    def tokenizer(self) -> str:
        return self.tokenizer_json

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return super().digest()


def read_tokenizer(sources: Sequence[str]) -> tuple[str, int]:
    """That of the first source that has one, and its number for a pad."""
    from transformers import AutoTokenizer, BertConfig

    for source in sources:
        folder = hub.folder_of(source, [*TOKENIZER_FILES, *_BESIDE_A_TOKENIZER])
        if any((folder / name).is_file() for name in TOKENIZER_FILES):
            try:
                own: Any = AutoTokenizer.from_pretrained(
                    folder, config=BertConfig(), trust_remote_code=False
                )
            except Exception as error:  # `tokenizers` raises nothing narrower
                raise UserError(f"the tokenizer of {source} cannot be read: {error}") from None
            return own.backend_tokenizer.to_str(), own.pad_token_id or 0
    raise UserError(f"{sources[0]} has no {' or '.join(TOKENIZER_FILES)}. Give a whole model.")


def text_encoder_sizes(config: Tree) -> Tree:
    """From a `config.json` of transformers."""
    names = {
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "blocks": "num_hidden_layers",
        "heads": "num_attention_heads",
        "mlp_width": "intermediate_size",
        "positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
    }
    return {own: config[name] for own, name in names.items() if name in config}


@dataclass(frozen=True)
class TimmModel(ModelFolder):
    """The pretrained encoder that `timm:NAME` names."""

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
            method=None,
            recipe="timm",
            task="encoder",
            encoder=TimmEncoder.name,
            preprocessor=Resize.name,
            is_base=True,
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


def open_model_folder(model: PathLike) -> ModelFolder:
    """Opens a MODEL argument: a model folder, a run folder, `hf:OWNER/NAME` or `timm:NAME`."""
    if str(model).startswith(TIMM):
        return TimmModel.named(str(model).removeprefix(TIMM))
    return ModelFolder.open(model)
