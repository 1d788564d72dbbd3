"""Follows each tutorial in an empty folder, on tiny data in the layout of its download."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import medloom

from support.commands import run
from support.manual import ROOT, STAND_INS, all_blocks, with_tiny_settings
from support.phantoms import phantom, save, write_data_set
from support.pictures import picture, save_picture
from support.reports import read_rows, write_rows

TUTORIALS = ROOT / "docs" / "tutorials"
REPORT = """<eCitation><AbstractText Label="FINDINGS">the heart is {size}</AbstractText>
<AbstractText Label="IMPRESSION"/><MeSH><major>{code}</major></MeSH><parentImage id="{name}"/>
</eCitation>"""


def write_decathlon(cases):
    folder, names = Path("Task04_Hippocampus"), [f"hippocampus_{n:03d}" for n in range(1, cases)]
    for seed, name in enumerate(names):
        image, mask, affine = phantom(seed)
        save(folder / "imagesTr" / f"{name}.nii.gz", image, affine)
        shutil.copy(save(folder / "labelsTr" / f"{name}.nii.gz", mask, affine), "nnunet-masks")
    save(folder / "imagesTs" / "hippocampus_999.nii.gz", phantom(99)[0], affine)
    pairs = [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in names]
    description = {"modality": {"0": "MRI"}, "training": pairs}
    description["labels"] = {"0": "background", "1": "Anterior", "2": "Posterior"}
    (folder / "dataset.json").write_text(json.dumps(description))


def write_images():
    rows, codes = [], ["normal", "Cardiomegaly/mild", "Pleural Effusion/left", "Opacity/lung"]
    for folder in ("skin/part_1", "new-images", "chest/images", "chest/ecgen-radiology"):
        Path(folder).mkdir(parents=True)
    for n in range(24):
        save_picture(Path(f"skin/part_1/ISIC_{n:07d}.jpg"), picture(n))
        rows.append({"lesion_id": f"HAM_{n}", "image_id": f"ISIC_{n:07d}"})
        rows[-1] |= {"dx": ("nv", "mel")[n % 2], "sex": ("female", "male")[n % 3 == 0]}
        save_picture(Path(f"chest/images/CXR{n}_IM-1.png"), picture(n))
        report = REPORT.format(size="large " * n, code=codes[n % 4], name=f"CXR{n}_IM-1")
        Path(f"chest/ecgen-radiology/{n}.xml").write_text(report)
    write_rows(Path("skin/metadata.csv"), rows)
    for path in ("xray.png", "new-images/a.png"):
        save_picture(Path(path), picture(99))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(reports, term_base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nnunet-masks").mkdir()
    monkeypatch.setattr(medloom, "train", with_tiny_settings(medloom.train))

    def demo(**_):
        return write_data_set(Path("medloom-demo/brain"), 2, 1, first_seed=100)

    monkeypatch.setattr(medloom, "demo", demo)


@pytest.mark.parametrize("page", sorted(TUTORIALS.glob("*.md")), ids=lambda page: page.stem)
def test_a_tutorial_runs_and_writes_the_files_that_it_names(page, capsys):
    text, variables = page.read_text(encoding="utf-8"), {}
    if "Task04" in text:
        write_decathlon(32 if "study/" in text else 12)
    else:
        write_images()
    for language, block in all_blocks(page):
        if language == "python":
            exec(block, variables)
        elif language == "yaml":
            Path(re.search(r"`(\w+\.yaml)`", text)[1]).write_text(block)
        for line in re.findall("(?m)^medloom (.*)", block) if language == "sh" else ():
            outcome = run(capsys, *(STAND_INS.get(word, word) for word in shlex.split(line)))
            assert outcome.status == 0, f"{line}\n{outcome.err}"

    named = re.findall(r"`(\w+/[\w/]+\.(?:csv|html|md))`", text)
    assert [path for path in named if not Path(path).is_file()] == []
    assert any(Path().glob("*/re*.html"))


def test_the_notebook_runs():
    write_decathlon(32)
    cells = json.loads((TUTORIALS / "few-labels.ipynb").read_text(encoding="utf-8"))["cells"]
    variables = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    used = [row for row in read_rows(Path("runs/second/splits.csv")) if row["mask"]]
    assert [row["split"] for row in used].count("train") == 10
    assert variables["scores"].cases == 20
