"""ONNX, checked in onnxruntime."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from medloom.commands.exports.description import describe
from medloom.commands.exports.graph import Graph
from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError, require_extra
from medloom.io.files import pretty_path, write_json
from medloom.io.volume import Array

OUTPUTS = {"encoder": "features", "reports": "embeddings", "labels": "logits", "masks": "logits"}


def write(model: OpenModel, draft: Path, path: Path) -> str:
    if model.info.task == "terms":
        model.refuse_encoder()
    require_extra("onnx", "the export to ONNX")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    graph, file = Graph(model), draft / path.name
    inputs = ["images", "prompts"][: len(graph.free_axes)]
    _save(graph, inputs, file)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(values: Sequence[Tensor]) -> list[Array]:
        return session.run(None, dict(zip(inputs, map(Tensor.numpy, values), strict=True)))

    apart = graph.check(run, "onnxruntime")
    shapes = {
        "inputs": {own.name: own.shape for own in session.get_inputs()},
        "outputs": {own.name: own.shape for own in session.get_outputs()},
    }
    write_json(file.with_suffix(".json"), shapes | describe(model) | {"difference": apart})
    return (
        f"onnxruntime gives PyTorch's numbers within {apart:.0e} of the largest. "
        f"{path.with_suffix('.json').name} describes the pre-processing."
    )


def _save(graph: Graph, inputs: list[str], file: Path) -> None:
    name, traced = OUTPUTS[graph.model.info.task], graph.traced()
    count = len(traced.graph_signature.user_outputs)
    # The exporter reports on its own workings, which say nothing to a user.
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                traced,
                input_names=inputs,
                output_names=[f"{name}_{n}" for n in range(count)] if count > 1 else [name],
                dynamic_shapes=graph.free_axes,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(
                f"{pretty_path(graph.model.path)} has a layer that ONNX lacks ({error.__cause__}). "
                "Try another --format."
            ) from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)
