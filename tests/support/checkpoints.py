"""Small checkpoints with the keys and the depth of the published ones."""

import json
import math
from pathlib import Path

import torch

import weights
from support.terms import write_vocabulary

PARITY = Path(__file__).parents[1] / "parity"
MPNET = {"model_type": "mpnet", "vocab_size": 30527, "max_position_embeddings": 514}
MPNET |= {"layer_norm_eps": 1e-5}
NARROW_MPNET = MPNET | {"hidden_size": 48, "intermediate_size": 192}


def narrow_state_dict(manifest, divisor=16):
    """Returns a manifest's tensors, dividing by `divisor` each size divisible by 4 times it."""
    entries = json.loads((PARITY / manifest).read_text())
    aliases = {key: target for key, target in entries.items() if isinstance(target, str)}
    state = {
        key: weights.tensor(key, [n if n % (4 * divisor) else n // divisor for n in shape])
        for key, shape in entries.items()
        if key not in aliases
    }
    return state | {key: state[target] for key, target in aliases.items()}


def write_mpnet(folder, config=NARROW_MPNET):
    """Writes the config and the vocabulary, which SAT's checkpoints lack."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_vocabulary(folder)
    return folder


def write_sat(network_path, text_path):
    for path, manifest in ((network_path, "manifest"), (text_path, "manifest_text")):
        torch.save({"model_state_dict": narrow_state_dict(f"sat/{manifest}.json")}, path)
    return network_path, text_path


def write_knowledge(path):
    state = narrow_state_dict("sat-knowledge/manifest.json")
    state["module.temperature"] = torch.tensor(math.log(1 / 0.07))
    torch.save({"model_state_dict": state, "atlas_loss": 1.0}, path)
    return path


def write_hyspark_encoder(path):
    torch.save(narrow_state_dict("hyspark/manifest.encoder.json", divisor=8), path)


def write_byol_backbone(path):
    """Writes the backbone at full width, because `import` recognises it by its width."""
    torch.save(weights.state_dict(PARITY / "byol" / "manifest-checkpoint.json"), path)
