"""Images with reports, and tiny base models in the layouts of open_clip and of transformers."""

import csv
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import weights
from support.pictures import COLOURS, picture, save_picture

PARITY = Path(__file__).parents[1] / "parity" / "ace-lora"
_FOLDER = TemporaryDirectory()
BASES = Path(_FOLDER.name)
"""This folder is filled by `write_bases`."""

WORDS = """a chest x - ray image of . , findings finding suggesting no abnormal there is the small
large seen in left right lung heart normal cyst mole scar red green blue clear""".split()  # noqa: SIM905
_COMMON = {"device": "cpu", "precision": "fp32", "batch_size": 8}
TINY = {
    "ace-lora": _COMMON | {"base": str(BASES / "clip"), "hypergraph.width": 16},
    "ace-lora-small": _COMMON
    | {"base.image": str(BASES / "dinov2"), "base.text": str(BASES / "bert"), "images.size": 32},
}
TINY_BERT = {
    "model_type": "bert",
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "max_position_embeddings": 64,
}
TINY_VIT = {"patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 4}


def base_weights(manifest):
    state = weights.state_dict(PARITY / manifest)
    return {
        key: weight / 4 if key.endswith("output.dense.weight") else weight
        for key, weight in state.items()
    }


def write_vocabulary(folder):
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    )


def write_open_clip(folder, tiny=True, state=None, image=(), text=()):
    """Writes the base model of the parity vectors in BiomedCLIP's folder layout."""
    bert = "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract"
    vision = {"timm_model_name": "vit_base_patch16_224", "timm_model_pretrained": False}
    vision |= {"timm_pool": "", "timm_proj": "linear", "image_size": 224}
    language = {"hf_model_name": bert, "hf_tokenizer_name": bert, "hf_proj_type": "mlp"}
    language |= {"hf_pooler_type": "cls_last_hidden_state_pooler", "context_length": 256}
    folder.mkdir(parents=True)
    if tiny:
        vision |= {"image_size": 64, "timm_model_kwargs": TINY_VIT | {"img_size": 64}}
        language |= {"context_length": 32}
        (folder / "config.json").write_text(json.dumps(TINY_BERT))
    model = {"vision_cfg": vision | dict(image), "text_cfg": language | dict(text)}
    normalisation = {
        "mean": [0.48145466, 0.4578275, 0.40821073],
        "std": [0.26862954, 0.26130258, 0.27577711],
    }
    config = {
        "model_cfg": model | {"embed_dim": 32 if tiny else 512},
        "preprocess_cfg": normalisation,
    }
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    if state is None:
        state = base_weights("tiny-manifest.json" if tiny else "manifest.json")
        state["logit_scale"] = torch.tensor(20.0).log()
    torch.save(state, folder / "open_clip_pytorch_model.bin")
    write_vocabulary(folder)
    return folder


def write_adapter(path, manifest="tiny-adapter-manifest.json", without=(), **metadata):
    """Writes an adapter in the layout of the released checkpoint."""
    nested = {"logit_scale": torch.tensor(20.0)}
    for key, weight in weights.state_dict(PARITY / manifest).items():
        first, _, rest = key.partition(".")
        if first.startswith("layer_"):
            part, matrix = rest.split(".")
            nested.setdefault(first, {}).setdefault(part, {})[matrix] = weight
        elif not first.startswith(without):
            nested.setdefault(first, {})[rest] = weight
    defaults = {"r": 4, "topk": 5, "k_nearest": 5, "params": ["q", "k", "v"], "position": "all"}
    torch.save({"weights": nested, "metadata": defaults | metadata}, path)
    return path


def write_transformer(folder, kind):
    """Saves a random `dinov2`, `vit` or `bert` with transformers, and returns the model."""
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 128}
    options = {"vocab_size": 64} if kind == "bert" else {"image_size": 40, "patch_size": 8}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes, **options)).eval()
    for name, weight in model.named_parameters():
        weight.data = weights.tensor(name, weight.shape)
    model.save_pretrained(folder)
    normalisation = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
    (folder / "preprocessor_config.json").write_text(json.dumps(normalisation))
    write_vocabulary(folder)
    return model


def write_bases():
    write_open_clip(BASES / "clip")
    for kind in ("dinov2", "bert"):
        write_transformer(BASES / kind, kind)


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_reports(folder, train=24, val=12):
    """Writes a table of images, reports and one column per label. A quarter have no finding."""
    rows = []
    for index in range(train + val):
        name = [*COLOURS, None][index % 4]
        path = folder / "images" / f"case{index}.png"
        save_picture(path, picture(index, COLOURS.get(name, (120, 120, 120))))
        others = ["The heart is normal.", "The left lung is clear.", "Zebedee is seen."]
        text = [f"Findings suggesting {name or 'no finding'}.", *others[: index % 3 + 1]]
        row = {"image": path, "text": " ".join(text), "patient": f"person{index}"}
        row |= {"split": "train" if index < train else "val"}
        rows.append(row | {finding: int(finding == name) for finding in COLOURS})
    return write_rows(folder / "table.csv", rows)
