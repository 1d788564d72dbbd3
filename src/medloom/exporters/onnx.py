"""Exports a model to ONNX, and verifies it in onnxruntime."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.errors import UserError, require_extra
from medloom.core.settings import Tree
from medloom.exporters.graph import Graph
from medloom.inference.model import LoadedModel
from medloom.io.files import write_json
from medloom.io.volume import Array
from medloom.methods.loading import task_of


def write(model: LoadedModel, draft: Path, path: Path) -> str:
    description = _describe(model)
    require_extra("onnx", "the export to ONNX")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    graph, file = Graph(model), draft / path.name
    inputs = graph.input_names
    _save(graph, inputs, file)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(values: Sequence[Tensor]) -> list[Array]:
        return session.run(None, dict(zip(inputs, map(Tensor.numpy, values), strict=True)))

    difference = graph.check(run, "onnxruntime")
    shapes = {
        "inputs": {node.name: node.shape for node in session.get_inputs()},
        "outputs": {node.name: node.shape for node in session.get_outputs()},
    }
    write_json(file.with_suffix(".json"), shapes | description | {"difference": difference})
    return (
        f"onnxruntime matches PyTorch to a relative error of {difference:.0e}. "
        f"{path.with_suffix('.json').name} describes the preprocessing."
    )


def _save(graph: Graph, inputs: list[str], file: Path) -> None:
    name, traced = task_of(graph.model.info).output_name, graph.traced()
    count = len(traced.graph_signature.user_outputs)
    # The exporter logs its internals, which mean nothing to a user.
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                traced,
                input_names=inputs,
                output_names=[f"{name}_{n}" for n in range(count)] if count > 1 else [name],
                dynamic_shapes=graph.dynamic_axes,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(
                f"{graph.model} has a layer that ONNX lacks ({error.__cause__}). "
                "Try another --format."
            ) from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)


def _describe(model: LoadedModel) -> Tree:
    """Returns what another tool must do before and after the network, in words and numbers."""
    info = model.info
    modalities = [" or ".join(dict.fromkeys(names)) for names in zip(*info.modalities, strict=True)]
    return {
        "task": info.task,
        "use": "For research, not clinical use.",
        "channels": info.channel_names or modalities,
        "labels": {str(value): name for value, name in info.labels.items()},
        "preprocessing": model.preprocessor.describe(model.input_shape),
        "postprocessing": task_of(info).describe_output(model),
    }
