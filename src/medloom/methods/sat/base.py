"""The pretrained text encoder that the setting `base` names."""

from functools import partial
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree, check
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.io import hub
from medloom.io.files import absolute, read_json
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.torch_files import read_state_dict
from medloom.methods.sat import keys
from medloom.methods.sat.settings import SharedConfig, TowerSettings
from medloom.networks.encoders.plain_unet import PlainUNetEncoder
from medloom.networks.pretrained import WEIGHTS, Base, read_tokenizer, text_encoder_sizes
from medloom.networks.weights import renamed
from medloom.tasks.term_retrieval.task import TermRetrieval

MARKERS = ("[CLS]", "[SEP]")


def open_text_encoder(config: SharedConfig) -> ModelFolder:
    if (source := config.base) is None:
        raise UserError("there is no text encoder. Name one with --set base=NAME, or give --init.")
    try:
        sizes = tower_settings(read_json(hub.fetch(source, ["config.json"])), source)
        tokenizer, weights = marked_tokenizer(source), hub.fetch(source, WEIGHTS)
    except hub.DownloadFailed as error:
        raise UserError(f"{error} That is --set base=FOLDER.") from None
    info = ModelInfo(
        method="sat.knowledge",
        recipe="base",
        task=TermRetrieval.name,
        encoder=PlainUNetEncoder.name,
        preprocessor=ResampleChannels.name,
        is_base=True,
        modalities=(),
        settings={"text_encoder": sizes.tree(), "terms": {}, "atlas_stage": False},
        bases=() if absolute(source).exists() else (source,),  # a path is private
    )
    return Base(Path(source), info, partial(_read_weights, weights), tokenizer)


def tower_settings(config: Tree, source: str) -> TowerSettings:
    kind, activation = config.get("model_type"), config.get("hidden_act", "gelu")
    plain = config.get("position_embedding_type", "absolute") == "absolute"
    if kind not in ("bert", "mpnet") or activation != "gelu" or not plain:
        raise UserError(
            f"{source} is no plain BERT or MPNet of transformers. Name another as base; "
            "a medloom model goes to --init."
        )
    return check(TowerSettings, text_encoder_sizes(config) | {"kind": kind})


def marked_tokenizer(source: str) -> str:
    """SAT wraps a text in BERT's markers, which to MPNet are ordinary words and not its own."""
    tokenizer = Tokenizer.from_str(read_tokenizer([source])[0])
    markers = [(marker, tokenizer.token_to_id(marker)) for marker in MARKERS]
    if not all(number for _, number in markers):
        raise UserError(f"the vocabulary of {source} lacks [CLS] or [SEP]. Name another as base.")
    tokenizer.post_processor = TemplateProcessing("[CLS] $A [SEP]", special_tokens=markers)
    return tokenizer.to_str()


def _read_weights(path: Path) -> dict[str, Tensor]:
    return renamed(read_state_dict(path), keys.TRANSFORMERS)
