"""The command line: each command is a thin layer over the function of the same name."""

import io
import json
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import medloom
from medloom.core.errors import listing
from medloom.core.layout import layouts_for

app = typer.Typer(
    help="Train medical-imaging models on your own scans. For research, not clinical use.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show patients' data
    rich_markup_mode=None,
)

Data = Annotated[
    list[str] | None,
    Option("--data", metavar="DATA", help="A folder of scans or a table. May be repeated."),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Devices = Annotated[
    int | None, Option(metavar="N", help="GPUs on each node or, without any, CPU processes.")
]
Nodes = Annotated[
    int | None, Option(metavar="N", help="Machines on which srun or torchrun starts the command.")
]
Precision = Annotated[str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16.")]
Modality = Annotated[
    str | None, Option(metavar="M", help="ct, mr, ... for a model that knows several.")
]
Prompts = Annotated[
    list[str] | None,
    Option("--prompt", metavar="TEXT", help="A label or structure, or NAME=TEXT. May be repeated."),
]
Tta = Annotated[bool, Option("--tta", help="Also look at each scan in a mirror, and average.")]
Ensemble = Annotated[
    list[str] | None,
    Option("--ensemble", metavar="MODEL", help="A further model to average with. May be repeated."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
SetData = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A data setting, such as data.columns.image=scan."),
]


def _assignments(flags: list[str] | None) -> dict[str, Any]:
    from medloom.io.files import parse_assignments

    return parse_assignments(flags or [])


def _show(result: Any, as_json: bool) -> None:
    print(json.dumps(result.as_dict(), allow_nan=False) if as_json else result)


def _is_first(devices: int | None, nodes: int | None) -> bool:
    """A launcher's processes all get the result, and one prints it."""
    return layouts_for(devices, nodes)[0].rank == 0


def _show_version(asked: bool) -> None:
    if asked:
        print(f"medloom {medloom.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[
        str, Option(metavar="DIR", help="Where the data, runs and masks go.")
    ] = "medloom-demo",
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Run the whole chain on a real brain MRI, in a few minutes."""
    print(medloom.demo(out, device=device, precision=precision))


@app.command()
def recipes(name: Annotated[str | None, Argument(metavar="[NAME]")] = None) -> None:
    """List the recipes, or print one in full as YAML."""
    print(medloom.recipes(name))


@app.command()
def inspect(
    data: Annotated[list[str], Argument(metavar="DATA...", help="Folders of scans, or tables.")],
    as_json: Json = False,
    out: Annotated[
        str | None, Option(metavar="PAGE.html", help="Also write a page, with a contact sheet.")
    ] = None,
    settings: SetData = None,
) -> None:
    """Say what is in your data, and what is wrong with it."""
    result = medloom.inspect(data, out=out, set=_assignments(settings))
    if as_json or result.cases or result.terms:
        _show(result, as_json)
    if not (result.cases or result.terms):
        raise medloom.UserError(
            f"nothing there can be used\n{listing([p['message'] for p in result.problems])}"
        )


@app.command()
def train(
    recipe: Annotated[
        str, Argument(metavar="RECIPE", help="A name from `medloom recipes`, or a YAML file.")
    ],
    data: Data = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The run's folder.")] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="A model, a run or timm:NAME to start from.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The run's length in updates.")] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Its length in passes over the cases.")
    ] = None,
    minutes: Annotated[
        float | None, Option(metavar="T", help="Its length in time, for the whole command.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Samples in an update, over all devices.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Fixes every random draw.")] = None,
    fold: Annotated[
        str | None, Option(metavar="K/N", help="Validate on part K of N of the patients.")
    ] = None,
    devices: Devices = None,
    nodes: Nodes = None,
    save_every: Annotated[
        int | None, Option(metavar="STEPS", help="Steps between checkpoints.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="auto, fp32, bf16 or fp16.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, such as optimizer.lr=1e-3."),
    ] = None,
) -> None:
    """Train a recipe. If it stops, run the same command again."""
    result = medloom.train(
        recipe,
        data,
        out,
        init=init,
        steps=steps,
        epochs=epochs,
        minutes=minutes,
        batch_size=batch_size,
        seed=seed,
        fold=fold,
        devices=devices,
        nodes=nodes,
        save_every=save_every,
        device=device,
        precision=precision,
        set=_assignments(settings),
    )
    if _is_first(devices, nodes):
        print(result)


@app.command()
def evaluate(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="A model or run folder.")] = None,
    data: Data = None,
    predictions: Annotated[
        str | None, Option(metavar="DIR", help="Any tool's masks, or its predictions.csv.")
    ] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="train, val, test or all.")] = None,
    prompt: Prompts = None,
    tta: Tta = False,
    ensemble: Ensemble = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Gets cases.csv and report.html.")
    ] = None,
    as_json: Json = False,
    tolerance_mm: Annotated[float, Option(metavar="MM", help="Of the surface Dice.")] = 1.0,
    devices: Devices = None,
    nodes: Nodes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    settings: SetData = None,
) -> None:
    """Score a model, or any tool's predictions, against the truth."""
    result = medloom.evaluate(
        model,
        data or (),
        predictions=predictions,
        split=split,
        prompt=prompt,
        tta=tta,
        ensemble=ensemble,
        out=out,
        tolerance_mm=tolerance_mm,
        devices=devices,
        nodes=nodes,
        device=device,
        precision=precision,
        set=_assignments(settings),
    )
    if _is_first(devices, nodes):
        _show(result, as_json)


@app.command()
def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A model or run folder.")],
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Scans, folders or tables.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the masks or predictions.csv go.")],
    prompt: Prompts = None,
    multi_label: Annotated[
        bool, Option("--multi-label", help="Score each prompt by itself, not as a rival class.")
    ] = False,
    modality: Modality = None,
    separate: Annotated[
        bool, Option("--separate", help="Also write a mask for each label.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each label's probability.")
    ] = False,
    tta: Tta = False,
    ensemble: Ensemble = None,
    format: Annotated[
        str, Option(metavar="NAME", help="nifti, which is PNG for a 2D image, or dicom-seg.")
    ] = "nifti",
    devices: Devices = None,
    nodes: Nodes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    settings: SetData = None,
) -> None:
    """Write a mask or a label for each scan. Run again, it does only what is missing."""
    result = medloom.predict(
        model,
        inputs,
        out,
        prompt=prompt,
        multi_label=multi_label,
        modality=modality,
        separate=separate,
        probabilities=probabilities,
        tta=tta,
        ensemble=ensemble,
        format=format,
        devices=devices,
        nodes=nodes,
        device=device,
        precision=precision,
        set=_assignments(settings),
    )
    if _is_first(devices, nodes):
        print(result)


@app.command()
def embed(
    model: Annotated[str, Argument(metavar="MODEL", help="A model, a run or timm:NAME.")],
    out: Annotated[str, Option(metavar="FILE.npz", help="Gets `embeddings` and `paths`.")],
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT...]", help="Scans, folders or tables.")
    ] = None,
    text: Annotated[
        list[str] | None,
        Option("--text", metavar="TEXT", help="In place of scans. May be repeated."),
    ] = None,
    modality: Modality = None,
    devices: Devices = None,
    nodes: Nodes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    settings: SetData = None,
) -> None:
    """Write the vector of each scan, or of each text."""
    result = medloom.embed(
        model,
        inputs or (),
        out,
        text=text,
        modality=modality,
        devices=devices,
        nodes=nodes,
        device=device,
        precision=precision,
        set=_assignments(settings),
    )
    if _is_first(devices, nodes):
        print(result)


@app.command()
def compare(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Models, runs or timm:NAME.")],
    out: Annotated[str, Option(metavar="DIR", help="Gets the results, and keeps the progress.")],
    data: Data = None,
    fractions: Annotated[
        str, Option(metavar="0.1,1", help="Shares of the labelled training patients.")
    ] = "0.1,1",
    seeds: Annotated[
        int | None, Option(metavar="N", help="Repeats: 5 for a linear probe, else 1.")
    ] = None,
    adapt: Annotated[
        str, Option(metavar="HOW", help="probe or fine-tune; auto probes labels, without --steps.")
    ] = "auto",
    steps: Annotated[int | None, Option(metavar="N", help="Of each fine-tuning: 500.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="In place of classify-small or segment-small.")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    precision: Precision = "auto",
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting of the recipe.")
    ] = None,
) -> None:
    """Did pre-training help? If it stops, run the same command again."""
    result = medloom.compare(
        models,
        data or (),
        out,
        fractions=fractions,
        seeds=seeds,
        adapt=adapt,
        steps=steps,
        recipe=recipe,
        device=device,
        precision=precision,
        set=_assignments(settings),
    )
    _show(result, as_json)


@app.command("import")
def import_checkpoint(
    kind: Annotated[
        str, Argument(metavar="KIND", help="ace-lora, open-clip, sat, byol or hyspark")
    ],
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...", help="The checkpoint, with ace-lora's base or sat's text encoder."
        ),
    ],
    out: Annotated[str, Option(metavar="MODEL", help="The new model folder.")],
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="What the file does not say: images.size=256."),
    ] = None,
) -> None:
    """Convert a published checkpoint into a model folder."""
    print(f"Model: {medloom.import_checkpoint(kind, files, out, set=_assignments(settings))}")


@app.command()
def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A model or run folder.")],
    format: Annotated[str, Option(metavar="NAME", help="onnx, timm, open-clip or monai-bundle.")],
    out: Annotated[str, Option(metavar="PATH", help="A new folder; for onnx, also FILE.onnx.")],
) -> None:
    """Write a model for another tool, which then needs no medloom."""
    print(medloom.export(model, format, out))


@app.command()
def cache(clear: Annotated[bool, Option("--clear", help="Delete it.")] = False) -> None:
    """Show where the cache of decoded scans is, and its size."""
    print(medloom.cache(clear=clear))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label or a name may not exist in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="medloom")
    except (medloom.UserError, medloom.RunStopped, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, medloom.UserError) else 1)
