"""The plain versions do what the published code does, with PyTorch's layers and default layout.

Each takes the weights of medloom's network, and returns its trainable parameters and a loss
function for each update of a step. Its batches are already augmented and on the device.
"""

import json
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.methods.ace_lora.published import adapter_key
from medloom.methods.ace_lora.published_open_clip import RENAMES as OPEN_CLIP_RENAMES
from medloom.methods.byol.method import Byol, view_loss
from medloom.methods.hyspark.published import RENAMES as HYSPARK_RENAMES
from medloom.methods.sat import published as sat_keys
from medloom.methods.sat.knowledge.network import atlas_loss, text_loss
from medloom.networks.encoders.families import encoder_of
from medloom.networks.weights import rename_key

import weights
from support.dense_hyspark import DenseHySparK
from support.plain_ace import PlainAce
from support.plain_sat import PlainSat

Batch = dict[str, Tensor]
Plain = tuple[Iterable[Tensor], list[Callable[[Batch], Tensor]]]


def _published(network: Any, manifest: str, key_of: Callable[[str], str | None]) -> Batch:
    """Copies the network's weights under their published names, and fills in those it omits."""
    parameters, copies = dict(network.named_parameters()), {}
    device = next(network.parameters()).device
    for key, shape in json.loads((Path(weights.__file__).parent / manifest).read_text()).items():
        if (name := key_of(key)) in parameters:
            copy = parameters[name].detach().flatten().clone().view(shape)
            copies[key] = copy.requires_grad_(parameters[name].requires_grad)
        elif isinstance(shape, list):
            copies[key] = weights.tensor(key, shape).to(device)
    return copies


def hyspark(training: Any, network: Any) -> Plain:
    state = _published(
        network, "hyspark/manifest.json", partial(rename_key, renames=HYSPARK_RENAMES)
    )
    dense = DenseHySparK(state, heads=12)
    return state.values(), [
        lambda batch: dense.loss(batch["image"], ~batch["scored"][:, 0, ::16, ::16, ::16])
    ]


def segment(training: Any, network: Any) -> Plain:
    state = _published(
        network, "hyspark/manifest.segment.json", partial(rename_key, renames=HYSPARK_RENAMES)
    )
    dense = DenseHySparK(state, heads=12)

    def loss(batch: Batch) -> Tensor:
        logits = dense.segment(batch["image"]).float()
        p, t = logits.softmax(1).flatten(2), F.one_hot(batch["mask"].flatten(1), 14).mT.float()
        dice = 1 - 2 * (p * t).sum(2) / ((p * p).sum(2) + t.sum(2) + 1e-6)
        return F.cross_entropy(logits, batch["mask"]) + dice.mean()

    return state.values(), [loss]


def ace_lora(training: Any, network: Any) -> Plain:
    base = _published(
        network, "ace-lora/manifest.json", partial(rename_key, renames=OPEN_CLIP_RENAMES)
    )
    adapter = _published(
        network,
        "ace-lora/adapter-manifest.json",
        lambda key: adapter_key(key, range(12), range(12)),
    )
    adapter["logit_scale"] = network.scale.detach().clone().requires_grad_()
    plain = PlainAce(base, adapter, heads=12, masks_pads=True)
    return adapter.values(), [
        lambda batch: plain.loss(batch["image"], batch["ids"], batch["group"][:, None])
    ]


def sat(manifest: str, training: Any, network: Any) -> Plain:
    """This skips the text encoder, which the published code runs in every step."""
    state = _published(network, manifest, partial(rename_key, renames=sat_keys.NETWORK_RENAMES))
    plain, pooled = PlainSat(state), training.as_model(network).pooled(training.vocabulary.texts)

    def loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            queries = network.queries(pooled[batch["texts"]], batch["modality"])
        return plain.loss(batch["image"], queries, batch["targets"], batch["texts"] >= 0)

    return state.values(), [loss]


def sat_knowledge(training: Any, network: Any) -> Plain:
    """Returns both updates of the last stage. Texts are padded only to the longest in the batch."""
    state = _published(
        network, "sat-knowledge/manifest.json", partial(rename_key, renames=sat_keys.TEXT_RENAMES)
    )
    state = {key: weight for key, weight in state.items() if "atlas_tower" in key}
    plain, texts = PlainSat(state), deepcopy(network)
    del texts.encoder, texts.token_projection

    def pooled(ids: Tensor) -> Tensor:
        valid = ids[:, (ids > 0).any(0)] > 0
        states = texts.text_encoder.model(ids[:, : valid.shape[1]], valid.long()).last_hidden_state
        return (states * valid[..., None]).sum(1) / valid.sum(1, keepdim=True)

    def mask_update(batch: Batch) -> Tensor:
        valid = batch["terms"] >= 0
        names = texts.queries(
            pooled(batch["ids"][valid]), batch["modality"].expand_as(valid)[valid]
        )
        regions = plain.regions(batch["image"], batch["masks"])[valid]
        return atlas_loss(texts.logits(regions, names), batch["terms"][valid])

    def text_update(batch: Batch) -> Tensor:
        features = [pooled(ids) for ids in batch["ids"].unbind(1)]
        pairs = (features, [*map(texts.text_projection, features)])
        return sum(text_loss(texts.logits(*pair), batch["term"]) for pair in pairs)

    return [*state.values(), *texts.parameters()], [mask_update, text_update]


def byol(training: Any, network: Any) -> Plain:
    """As published, SimSiam runs the online network again for the targets."""
    plain = Byol(
        encoder_of(training.info).module, training.config.heads, network.target is not None
    )
    plain.to(next(network.parameters()).device).load_state_dict(network.state_dict())
    online = torch.nn.Sequential(plain.encoder, plain.projector)

    def loss(batch: Batch) -> Tensor:
        views = [batch[key].contiguous() for key in ("first", "second")]
        with torch.no_grad():
            if plain.target:
                for ema, new in zip(plain.target.parameters(), online.parameters(), strict=True):
                    ema.data = ema * 0.99 + new * 0.01
            targets = torch.cat([(plain.target or online)(view) for view in views])
        predictions = torch.cat([plain.predictor(online(view)) for view in views])
        return view_loss(predictions, targets) / len(views[0])

    return plain.parameters(), [loss]


def classify(training: Any, network: Any) -> Plain:
    plain = training.network_for(training.info).to(network.head.weight.device)
    plain.load_state_dict(network.state_dict())

    def loss(batch: Batch) -> Tensor:
        summed = training.losses(plain, batch | {"image": batch["image"].contiguous()})["loss"]
        return summed / len(batch["image"])

    return plain.parameters(), [loss]


PLAIN = {
    "hyspark": hyspark,
    "ace-lora": ace_lora,
    "sat-nano": partial(sat, "sat/manifest.json"),
    "sat-pro": partial(sat, "sat/manifest_pro.json"),
    "sat-knowledge": sat_knowledge,
    "simsiam": byol,
    "byol": byol,
    "hyspark-finetune": segment,
    "classify": classify,
}
