"""Runs the documented commands in order, on tiny data with the file names that the docs use."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.figure import Figure

import medloom

from support import checkpoints
from support.commands import run
from support.dicom import write_series
from support.encoders import serve_as_hub
from support.manual import ROOT, STAND_INS, blocks, with_tiny_settings
from support.phantoms import phantom, save, write_data_set
from support.plots import no_subplots
from support.reports import read_rows, write_adapter, write_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_example_files(pictures, reports, terms):
    for name, modality in {"study": "MRI", "brain": "MRI", "abdomen": "CT"}.items():
        write_data_set(Path(name), 4, 1, first_seed=10 * len(name), modality=modality)
    shutil.copytree(pictures.parent / "images", "images")
    shutil.copytree("images", "new-images")
    for copy in ("scans", "study/images"):
        shutil.copytree("study/imagesTr", copy)
    files = {"images.csv": pictures, "reports.csv": reports, "xray.png": "images/case0.png"}
    for name, source in (files | {"terms.json": terms / "anatomy.json"}).items():
        shutil.copy(source, name)
    rows = enumerate(read_rows(Path("images.csv")))
    write_rows(Path("images.csv"), [row | {"sex": "FM"[n % 2], "age": 20 + n} for n, row in rows])
    image, mask, affine = phantom(99)
    for channel in ("t1", "t2"):
        save(Path(f"patients/p1/first_{channel}.nii.gz"), image, affine)
    Path("photos/train/mole").mkdir(parents=True)
    shutil.copy("xray.png", "photos/train/mole/p1_left.jpg")
    for name, voxels in {"ct/a.nrrd": image, "outlines/a-box.nrrd": np.sign(mask)}.items():
        Path(name).parent.mkdir()
        sitk.WriteImage(sitk.GetImageFromArray(voxels), name)
    for name in ("new-scan.nii.gz", "ct.nii.gz"):
        save(Path(name), image, affine)
    write_series(Path("dicom-export"), image.astype(np.int16), affine)
    write_adapter(Path("ACE_LoRA.pt"))
    checkpoints.write_byol_backbone("byol_100.pth")
    checkpoints.write_hyspark_encoder("hybird_ct_pretrained_timm_style_mask75.pth")
    checkpoints.write_sat("nano.pth", "nano_text_encoder.pth")
    checkpoints.write_knowledge("multimodal_sat_ds.pth")


def with_short_trials(compare):
    def compare_briefly(*arguments, **options):
        if options.get("patients"):
            options |= {"patients": 1, "minutes": None, "steps": 1, "seeds": 1}
            options["set"] = {"crop": [16, 16, 8]}
        return compare(*arguments, **options)

    return compare_briefly


@pytest.mark.usefixtures("rendered")
def test_the_documented_commands_run(pictures, reports, terms, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(medloom, "train", with_tiny_settings(medloom.train))
    monkeypatch.setattr(medloom, "compare", with_short_trials(medloom.compare))
    hub = {"sentence-transformers/all-mpnet-base-v2": checkpoints.write_mpnet(tmp_path / "mpnet")}
    serve_as_hub(monkeypatch, hub)
    write_example_files(pictures, reports, terms)
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    # Starting a process takes seconds, and multi-process training is tested elsewhere.
    lines = (
        re.sub(r"--devices \d+", "--devices 1", line)
        for line in lines
        if line[:8] == "medloom " and line[8:12] != "demo"
    )
    commands = dict.fromkeys(tuple(shlex.split(line, comments=True)[1:]) for line in lines)
    assert len(commands) > 30
    rendered_kinds = set()
    for args in commands:
        if "--out" in args:
            shutil.rmtree(args[args.index("--out") + 1], ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch:
            # Figures are rendered once for each verb, and for `train` once for each recipe.
            if (kind := args[: 1 + (args[0] == "train")]) in rendered_kinds:
                patch.setattr(Figure, "subplots", no_subplots)
                patch.setattr(Figure, "savefig", lambda *_, **__: None)
            outcome = run(capsys, *(STAND_INS.get(arg, arg) for arg in args))
        rendered_kinds |= {kind} if "--out" in args else set()
        assert outcome.status == 0, f"{shlex.join(args)}\n{outcome.err}"
        if args[0] == "import":
            medloom.load(args[args.index("--out") + 1])
    for block in blocks(ROOT / "docs" / "python.md", "python"):
        exec(block, {})
    pages = [path.read_text(encoding="utf-8") for path in Path().rglob("*.html")]
    signatures = {
        encoded for page in pages for encoded in re.findall("data:image/png;base64,(.{7})", page)
    }
    assert signatures == {"iVBORw0"}  # a PNG's signature


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_every_link_resolves():
    for page in [*PAGES, *ROOT.glob("docs/tutorials/*.md")]:
        for file, anchor in re.findall(
            r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.+)", target.read_text(encoding="utf-8"))
                slugs = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
                assert anchor in slugs, (page.name, file, anchor)
