"""Exports a 3D segmenter as a MONAI bundle, with its preprocessing as MONAI transforms."""

import shlex
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.data.preprocessing.volumes import CLIPPED_HU, CLIPPED_PERCENTILES
from medloom.data.settings import IntensityWindow
from medloom.exporters.graph import Graph
from medloom.inference.model import LoadedModel
from medloom.io.files import file_name, make_folder, pretty_path, write_json, write_text
from medloom.methods.base import training_class_of
from medloom.networks.heads import Segmenter

NETWORK, WEIGHTS = "models/model.pt2", "models/model.pt"
MIN_MONAI_VERSION = "1.5.0"
"""Only running the bundle needs MONAI, so it may not be installed here."""
SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)
COMMAND = (
    "python -m monai.bundle run --config_file {config} --bundle_root {root} "
    "--dataset_dir SCANS --output_dir MASKS"
)


def write(model: LoadedModel, draft: Path, path: Path) -> str:
    info = model.info
    if not isinstance(model.network, Segmenter) or model.preprocessor.spatial_dims != 3:
        raise UserError(f"{model} is not a 3D model of `segment`. Try --format onnx.")
    graph = Graph(model)
    program = graph.traced()
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    make_folder((draft / NETWORK).parent)
    with warnings.catch_warnings(action="ignore"):  # about channels last, which is checked below
        torch.export.save(program, draft / NETWORK)
        exported = torch.export.load(draft / NETWORK).module()
    graph.check(lambda inputs: [exported(*inputs).detach().numpy()], "torch.export")
    torch.save(exported.state_dict(), draft / WEIGHTS)

    configs = {}
    for number, kind in enumerate(info.modalities):
        configs[kind] = f"inference{'_' + file_name('_'.join(kind)) if number else ''}.json"
        write_json(draft / "configs" / configs[kind], _inference(model, kind))
    write_json(draft / "configs" / "metadata.json", _metadata(model))
    is_multi_channel = model.preprocessor.channels > 1
    files = "NAME_0000.nii.gz, NAME_0001.nii.gz, ..." if is_multi_channel else "NIfTI files"
    notes = [
        "# A medloom segmenter for MONAI\n\nFor research, not for clinical use. In this folder:",
        *(
            f"    # {'+'.join(kind)!r}\n    " + COMMAND.format(config=f"configs/{name}", root=".")
            for kind, name in configs.items()
        ),
        f"SCANS is a folder of {files}",
    ]
    if omitted := _omitted_steps(model):
        notes.append(f"Unlike `medloom predict`, it does not {' or '.join(omitted)}.")
        warn(f"unlike `medloom predict`, the bundle does not {' or '.join(omitted)}.")
    write_text(draft / "docs" / "README.md", "\n\n".join(notes) + "\n")
    config = shlex.quote(pretty_path(path / "configs" / "inference.json"))
    return COMMAND.format(config=config, root=shlex.quote(pretty_path(path)))


def _omitted_steps(model: LoadedModel) -> list[str]:
    steps = {
        "reorient oblique thick slices": model.settings.preparation.slice_axis is not None,
        "search for a scan's orientation": model.settings.find_orientation,
        "keep only a structure's largest component": model.info.single_piece_labels
        or model.info.single_piece_foreground,
    }
    return [step for step, is_used in steps.items() if is_used]


def _transform(name: str, key: str = "image", **arguments: Any) -> Tree:
    return {"_target_": name, "keys": key, **arguments}


def _inference(model: LoadedModel, modalities: Sequence[str]) -> Tree:
    """MONAI runs this config's expressions as Python, so only numbers are inserted in them."""
    info, count = model.info, len(modalities)
    values = [0, *info.labels]
    postprocessing = [
        _transform(
            "Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False
        ),
        _transform("AsDiscreted", "pred", argmax=True),
        _transform(
            "MapLabelValued", "pred", orig_labels=[*range(len(values))], target_labels=values
        ),
        _transform(
            "SaveImaged",
            "pred",
            output_dir="@output_dir",
            output_postfix="",
            output_dtype="uint8" if max(values) < 256 else "int32",
            separate_folder=False,
            resample=False,
        ),
    ]
    return {
        "imports": ["$import pathlib", "$import sys"],
        "bundle_root": ".",
        "dataset_dir": "$@bundle_root + '/scans'",
        "output_dir": "$@bundle_root + '/masks'",
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "files": "$sorted(map(str, pathlib.Path(@dataset_dir).glob('[!.]*.nii*'))) "
        "or sys.exit('No NIfTI file lies directly in ' + str(@dataset_dir))",
        "datalist": f"$[{{'image': @files[n:n+{count}]}} for n in range(0, len(@files), {count})]",
        "network_def": f"$torch.export.load(@bundle_root + '/{NETWORK}').module()",
        "weights": f"$torch.load(@bundle_root + '/{WEIGHTS}', weights_only=True)",
        "network": "$(@network_def.load_state_dict(@weights), @network_def.to(@device))[1]",
        "preprocessing": {"_target_": "Compose", "transforms": _preprocessing(model, modalities)},
        "inferer": {
            "_target_": "SlidingWindowInferer",
            "roi_size": model.input_shape,
            "overlap": model.settings.window.overlap,
            "mode": "gaussian",
        },
        "postprocessing": {"_target_": "Compose", "transforms": postprocessing},
        "logits": "$torch.no_grad()(lambda x: @inferer(x[None].to(@device), @network)[0].cpu())",
        "run": [
            "$[bool(@postprocessing(dict(case, pred=@logits(case['image'])))) "
            "for case in map(@preprocessing, @datalist)]"
        ],
    }


def _preprocessing(model: LoadedModel, modalities: Sequence[str]) -> list[Tree]:
    """Reproduces the steps of `data.preprocessing.volumes`."""
    settings = model.settings.preparation
    intensities = [channel.intensity for channel in settings.of_channels(modalities)]
    foreground = ", ".join(
        f"x[{n}] != 0" if intensity == "zscore" else f"x[{n}] > {getattr(intensity, 'low', 0)}"
        for n, intensity in enumerate(intensities)
    )
    select = f"$lambda x: (lambda y: y | ~y.any())(torch.stack([{foreground}]))"
    trim = [_transform("CropForegroundd", source_key="image", select_fn=select)] * settings.trim
    spacing = settings.modalities[modalities[0]].spacing_mm
    resample = [_transform("Spacingd", pixdim=spacing, mode="bilinear", diagonal=False)]
    normalised = ", ".join(map(_normalised, range(len(modalities)), intensities, modalities))
    return [
        _transform("LoadImaged", ensure_channel_first=True),
        _transform("Orientationd", axcodes=model.info.orientation, labels=None),
        *(trim + resample if {*intensities} == {"zscore"} else resample + trim),
        _transform("Lambdad", func=f"$lambda x: x.copy_(torch.stack([{normalised}]))"),
    ]


def _normalised(channel: int, intensity: IntensityWindow | str, modality: str) -> str:
    x = f"x.as_tensor()[{channel}]"
    if isinstance(intensity, IntensityWindow):
        clipped = f"{x}.clamp({intensity.low}, {intensity.high})"
        return f"({clipped} - {intensity.mean}) / {intensity.std}"
    if intensity == "clipped":
        bounds = CLIPPED_HU if modality == "ct" else f"np.percentile({x}, {CLIPPED_PERCENTILES})"
        x = f"{x}.clamp(*{bounds})"
    return f"(lambda y: (y - y.mean()) / (y.std(correction=0) or 1))({x})"


def _metadata(model: LoadedModel) -> Tree:
    info = model.info

    def tensor(kind: str, names: Sequence[str]) -> Tree:
        return {
            "type": "image",
            "format": kind,
            "num_channels": len(names),
            "spatial_shape": model.input_shape,
            "dtype": "float32",
            "value_range": [],
            "is_patch_data": True,
            "channel_def": {str(number): name for number, name in enumerate(names)},
        }

    image = tensor("magnitude", info.channel_names or info.modalities[0])
    return {
        "schema": SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": "Exported by medloom."},
        "monai_version": MIN_MONAI_VERSION,
        "numpy_version": metadata.version("numpy"),
        "pytorch_version": torch.__version__,
        "required_packages_version": {"nibabel": metadata.version("nibabel")},
        "name": f"medloom {info.recipe}",
        "task": "Segmentation",
        "description": f"Trained for {info.steps:,} steps on {len(info.trained_on):,} scans.",
        "authors": "",
        "copyright": "",
        "intended_use": "For research, not clinical use.",
        "references": [training_class_of(info).paper],
        "network_data_format": {
            "inputs": {"image": image | {"modality": info.modalities[0][0]}},
            "outputs": {"pred": tensor("segmentation", ["background", *info.labels.values()])},
        },
    }
