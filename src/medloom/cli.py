"""The command line. Each command passes its parameters to the function of the same name.

The parameters are declared again here, so that `--help` need not import those functions.
"""

import io
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import medloom
from medloom.core.errors import listing
from medloom.core.ranks import defer_full_garbage_collection, layouts_for


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # typer would exit with status 130, and say nothing
            raise medloom.RunStopped("interrupted before the command had finished.") from None


app = typer.Typer(
    cls=_Commands,
    help="Train medical-imaging models on your own scans. For research, not clinical use.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show patients' data
    rich_markup_mode=None,
)


def _argument(metavar: str, help: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def _option(metavar: str, help: str, *name: str) -> Any:
    return typer.Option(*name, metavar=metavar, help=help)


def _switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def _set_option(help: str) -> Any:
    return _option("KEY=VALUE", help)


ENCODERS = "a model, a run, timm:NAME or hf:OWNER/NAME"
ADAPTATIONS = "auto, probe, last-blocks, lora or fine-tune"
Repeated = list[str] | None
DEVICE = _option("NAME", "Device: auto, cpu, cuda, cuda:N or mps.")
PRECISION = _option("NAME", "Mixed precision: auto, bf16 or fp16; fp32 turns it off.")
Device = Annotated[str, DEVICE]
Precision = Annotated[str, PRECISION]
Model = Annotated[str, _argument("MODEL", "A model folder or a run folder.")]
Data = Annotated[Repeated, _option("DATA", "Data: a folder or a table. May be repeated.", "--data")]
Devices = Annotated[int | None, _option("N", "GPUs per node, or CPU processes if no GPU.")]
Nodes = Annotated[int | None, _option("N", "Nodes on which srun or torchrun starts the command.")]
Modality = Annotated[str | None, _option("M", "Modality (ct, mr, ...), if a model knows several.")]
Prompts = Annotated[Repeated, _option("TEXT", "Text prompt: a name or NAME=TEXT. May be repeated.")]
Tta = Annotated[bool, _switch("--tta", "Test-time augmentation: average over flipped copies.")]
Ensemble = Annotated[Repeated, _option("MODEL", "Ensemble: a model to average. May be repeated.")]
Json = Annotated[bool, _switch("--json", "JSON output: print the result as one object.")]
SetData = Annotated[Repeated, _set_option("Data setting, such as data.columns.image=scan.")]


def _call(command: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Calls a function with a command's parameters. Those not given keep the function's default."""
    from medloom.io.files import parse_assignments

    arguments = {name: value for name, value in parameters.items() if value is not None}
    arguments.pop("as_json", None)
    if "set" in arguments:
        arguments["set"] = parse_assignments(arguments["set"])
    return command(**arguments)


def _show(result: Any, as_json: bool) -> None:
    print(json.dumps(result.as_dict(), allow_nan=False) if as_json else result)


def _run(command: Callable[..., Any], parameters: dict[str, Any]) -> None:
    """Prints the result of `_call`. All of a launcher's processes get it, so only rank 0 prints."""
    result = _call(command, parameters)
    devices, nodes = parameters.get("devices"), parameters.get("nodes")
    if "nodes" not in parameters or layouts_for(devices, nodes)[0].rank == 0:
        _show(result, parameters.get("as_json", False))


def _show_version(requested: bool) -> None:
    if requested:
        print(f"medloom {medloom.__version__}")
        raise typer.Exit


VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")


@app.callback()
def _options(version: Annotated[bool, VERSION] = False) -> None:
    pass


@app.command()
def demo(
    out: Annotated[str, _option("DIR", "Output folder for data, runs and masks.")] = "medloom-demo",
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Run the whole pipeline on a real brain MRI, in a few minutes."""
    _run(medloom.demo, locals())


@app.command()
def recipes(name: Annotated[str | None, _argument("[NAME]")] = None) -> None:
    """List the recipes, or print one in full as YAML."""
    _run(medloom.recipes, locals())


@app.command()
def inspect(
    data: Annotated[list[str], _argument("DATA...", "Folders of scans, tables or patterns.")],
    as_json: Json = False,
    out: Annotated[str | None, _option("PAGE.html", "HTML report, with a contact sheet.")] = None,
    table: Annotated[str | None, _option("FILE.csv", "Table of the cases, to edit.")] = None,
    set: SetData = None,
) -> None:
    """Summarise your data, and report what is wrong with it."""
    result = _call(medloom.inspect, locals())
    if as_json or result.cases or result.terms:
        _show(result, as_json)
    if not (result.cases or result.terms):
        messages = [problem["message"] for problem in result.problems]
        raise medloom.UserError(f"nothing there can be used\n{listing(messages)}")


@app.command()
def train(
    recipe: Annotated[str, _argument("RECIPE", "A name from `medloom recipes`, or a YAML file.")],
    data: Data = None,
    out: Annotated[str | None, _option("RUN", "Output folder of the run.")] = None,
    init: Annotated[str | None, _option("MODEL", f"Initial weights: {ENCODERS}.")] = None,
    adapt: Annotated[str | None, _option("HOW", f"Adaptation of --init: {ADAPTATIONS}.")] = None,
    steps: Annotated[int | None, _option("N", "Training length in optimiser steps.")] = None,
    epochs: Annotated[float | None, _option("N", "Training length in epochs.")] = None,
    minutes: Annotated[float | None, _option("T", "Time budget of the whole command.")] = None,
    batch_size: Annotated[int | None, _option("N", "Global batch size, over all devices.")] = None,
    seed: Annotated[int | None, _option("N", "Random seed of the whole run.")] = None,
    fold: Annotated[str | None, _option("K/N", "Cross-validation: hold out fold K of N.")] = None,
    devices: Devices = None,
    nodes: Nodes = None,
    save_every: Annotated[int | None, _option("STEPS", "Checkpoint interval in steps.")] = None,
    keep_every: Annotated[int | None, _option("STEPS", "Keep a model at this interval.")] = None,
    device: Annotated[str | None, DEVICE] = None,
    precision: Annotated[str | None, PRECISION] = None,
    set: Annotated[Repeated, _set_option("Setting override, such as optimizer.lr=1e-3.")] = None,
    dry_run: Annotated[bool, _switch("--dry-run", "Dry run: only show the plan.")] = False,
    as_json: Json = False,
) -> None:
    """Train a recipe. If it stops, run the same command to resume."""
    _run(medloom.train, locals())


@app.command()
def evaluate(
    model: Annotated[str | None, _argument("[MODEL]", "A model folder or a run folder.")] = None,
    data: Data = None,
    predictions: Annotated[
        str | None, _option("DIR", "Predictions of any tool: its masks, or its predictions.csv.")
    ] = None,
    split: Annotated[str | None, _option("NAME", "Data split: train, val, test or all.")] = None,
    prompt: Prompts = None,
    tta: Tta = False,
    ensemble: Ensemble = None,
    by: Annotated[
        Repeated,
        _option("COLUMN", "Subgroups: a column, such as sex or age:40,60. May be repeated."),
    ] = None,
    against: Annotated[
        str | None, _option("MODEL_OR_DIR", "Paired comparison: another model, or predictions.")
    ] = None,
    out: Annotated[str | None, _option("DIR", "Output folder: report, tables and figures.")] = None,
    as_json: Json = False,
    tolerance_mm: Annotated[float, _option("MM", "Surface Dice tolerance in millimetres.")] = 1.0,
    devices: Devices = None,
    nodes: Nodes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    set: SetData = None,
) -> None:
    """Score a model, or any tool's predictions, against the ground truth."""
    _run(medloom.evaluate, locals())


@app.command()
def predict(
    model: Model,
    inputs: Annotated[list[str], _argument("INPUT...", "Scans, folders or tables.")],
    out: Annotated[str, _option("DIR", "Output folder for the masks or predictions.csv.")],
    prompt: Prompts = None,
    multi_label: Annotated[
        bool, _switch("--multi-label", "Multi-label classification: score each prompt separately.")
    ] = False,
    modality: Modality = None,
    separate: Annotated[bool, _switch("--separate", "Binary masks: add one per label.")] = False,
    probabilities: Annotated[
        bool, _switch("--probabilities", "Probability maps: also write one for each label.")
    ] = False,
    tta: Tta = False,
    ensemble: Ensemble = None,
    format: Annotated[
        str, _option("NAME", "Mask format: nifti (2D: PNG), dicom-seg or rtstruct.")
    ] = "nifti",
    overwrite: Annotated[
        bool, _switch("--overwrite", "Replace your own and edited files in DIR, with no backup.")
    ] = False,
    devices: Devices = None,
    nodes: Nodes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    set: SetData = None,
) -> None:
    """Write a mask, a label or a value for each scan. A second call does only what is missing."""
    _run(medloom.predict, locals())


@app.command()
def embed(
    model: Annotated[str, _argument("MODEL", f"Encoder: {ENCODERS}.")],
    out: Annotated[str, _option("FILE.npz", "Output file, with `embeddings` and `paths`.")],
    inputs: Annotated[Repeated, _argument("[INPUT...]", "Scans, folders or tables.")] = None,
    text: Annotated[Repeated, _option("TEXT", "Text to embed. May be repeated.", "--text")] = None,
    modality: Modality = None,
    devices: Devices = None,
    nodes: Nodes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    set: Annotated[Repeated, _set_option("Data setting, or a 2D encoder's images.size.")] = None,
) -> None:
    """Write the embedding of each scan, or of each --text."""
    _run(medloom.embed, locals())


@app.command()
def compare(
    out: Annotated[str, _option("DIR", "Output folder for the results and the finished trials.")],
    models: Annotated[Repeated, _argument("MODEL...", f"Encoders: each {ENCODERS}.")] = None,
    data: Data = None,
    fractions: Annotated[str, _option("0.1,1", "Fractions of the training patients.")] = "0.1,1",
    patients: Annotated[
        str | None,
        _option("1,3,7", "Numbers of labelled patients. The others' scans serve as unlabelled."),
    ] = None,
    seeds: Annotated[int | None, _option("N", "Seeds: 5 for a probe, else 1 to 3.")] = None,
    adapt: Annotated[
        str,
        _option(
            "HOW", f"Adaptation: {ADAPTATIONS}. auto is a probe, but not for masks or with --steps."
        ),
    ] = "auto",
    steps: Annotated[int | None, _option("N", "Fine-tuning steps per trial: 500.")] = None,
    minutes: Annotated[
        float | None, _option("T", "Minutes per trial, in place of steps: 5 with --patients.")
    ] = None,
    recipe: Annotated[
        str | None, _option("NAME", "Recipe to use in place of the small one that fits the data.")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    precision: Precision = "auto",
    set: Annotated[Repeated, _set_option("Setting override for the recipe.")] = None,
) -> None:
    """Measure what pre-training and unlabelled scans add. The same command resumes it."""
    _run(medloom.compare, locals() | {"models": models or (), "data": data or ()})


@app.command("import")
def import_checkpoint(
    kind: Annotated[str, _argument("KIND", "ace-lora, open-clip, sat, byol or hyspark")],
    files: Annotated[
        list[str],
        _argument("FILE...", "The checkpoint, with ace-lora's base model or sat's text encoder."),
    ],
    out: Annotated[str, _option("MODEL", "Output folder of the new model.")],
    set: Annotated[Repeated, _set_option("Setting that the file lacks: images.size=256.")] = None,
) -> None:
    """Convert a published checkpoint into a model folder."""
    print(f"Model: {_call(medloom.import_checkpoint, locals())}")


@app.command()
def export(
    model: Model,
    format: Annotated[str, _option("NAME", "Format: onnx, timm, open-clip or monai-bundle.")],
    out: Annotated[str, _option("PATH", "Output: a new folder or, for onnx, FILE.onnx.")],
) -> None:
    """Export a model to another tool, which then does not need medloom."""
    _run(medloom.export, locals())


@app.command()
def cache(clear: Annotated[bool, _switch("--clear", "Delete the cache.")] = False) -> None:
    """Show the location and the size of the cache of decoded scans."""
    _run(medloom.cache, locals())


def main() -> None:
    defer_full_garbage_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label or a name may not exist in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="medloom")
    except (medloom.UserError, medloom.RunStopped, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, medloom.UserError) else 1)
