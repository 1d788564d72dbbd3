"""Reading SAT's JSON Lines files, overlapping labels and terminology files."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medloom
from medloom.data.cases import modality_name
from medloom.data.discover import discover
from medloom.data.grids import bounding_box
from medloom.data.masks import combine_masks, values_of
from medloom.data.reading import load_case
from medloom.data.settings import DataSettings
from medloom.data.splits import assign_splits
from medloom.data.terms import Statement, is_held_out, split_statements, take_terms
from medloom.io.files import file_name

from support.phantoms import TINY, phantom, save, write_data_set

NAMES = ["left box", "right box", "both box"]


def write_lines(path, lines):
    path.write_text("\n".join(map(json.dumps, lines)) + "\n")
    return path


def three_masks(mask):
    return np.stack([mask == 1, mask == 2, mask > 0])


def line_of(folder, form, seed=0):
    """Writes a phantom whose third label is the union of the others, and returns its line."""
    image, mask, affine = phantom(seed)
    line = {"label": NAMES, "modality": "MRI T1", "dataset": form, "patient_id": seed}
    if form == "channels":
        save(folder / f"{seed}.nii.gz", image, affine)
        save(
            folder / f"{seed}-mask.nii.gz",
            np.moveaxis(three_masks(mask), 0, -1).astype("u1"),
            affine,
        )
        return line | {"image": f"{seed}.nii.gz", "mask": f"{seed}-mask.nii.gz"}
    np.save(folder / f"{seed}.npy", (image[None] - image.mean()) / image.std())
    (folder / str(seed)).mkdir()
    boxes = [bounding_box(region) for region in three_masks(mask)]
    for name, region, box in zip(NAMES, three_masks(mask), boxes, strict=True):
        np.save(folder / str(seed) / f"{name}.npy", region[*box])
    return line | {
        "image": "/raw/data/that/is/gone.nii.gz",
        "renorm_image": f"{seed}.npy",
        "renorm_segmentation_dir": str(seed),
        "renorm_y1x1z1_y2x2z2": [[s.start for s in box] + [s.stop for s in box] for box in boxes],
    }


@pytest.mark.parametrize("form", ["channels", "converted", "regions"])
def test_overlapping_labels_are_read_in_full(tmp_path, term_base, form):
    if form == "regions":
        data = write_data_set(tmp_path / "data", train=1, val=0)
        labels = {"background": 0, "left box": 1, "right box": [2], "both box": [1, 2]}
        (data / "dataset.json").write_text(
            json.dumps({"channel_names": {"0": "T1"}, "labels": labels})
        )
    else:
        data = write_lines(tmp_path / "lines.jsonl", [line_of(tmp_path, form)])

    [case] = discover(DataSettings(sources=[str(data)])).cases
    loaded = load_case(case)
    assert np.array_equal([loaded.region(n) for n in (1, 2, 3)], three_masks(phantom(0)[1]))
    assert medloom.inspect(data).labels == dict.fromkeys(NAMES, 1)

    run = medloom.train("sat-small", data, tmp_path / "run", steps=1, set=TINY["sat-small"]).run
    left, right, both = (
        row["true_ml"] for row in medloom.evaluate(run, data, split="all").per_case
    )
    assert both == pytest.approx(left + right) == 560 * (0.003 if form == "converted" else 0.00375)


@given(st.integers(0, 1000), st.integers(1, 6))
def test_any_masks_round_trip_through_one_label_map(seed, count):
    masks = np.random.default_rng(seed).random((count, 5, 4, 3)) < 0.4
    labels = {2 * n + 1: "" for n in range(count)}
    entries = ((label, (), mask) for label, mask in zip(labels, masks, strict=True))
    label_map, overlaps = combine_masks(entries, (5, 4, 3), labels, Path())
    assert np.array_equal([np.isin(label_map, values_of([n], overlaps)) for n in labels], masks)


def test_each_line_has_its_own_labels_split_and_orientation(tmp_path, monkeypatch):
    image, mask, affine = phantom(0)
    save(tmp_path / "a.nii.gz", image, affine)
    save(tmp_path / "b.nii.gz", image + 1, affine)
    save(tmp_path / "mask.nii.gz", mask, affine)
    line = {"image": "a.nii.gz", "mask": "mask.nii.gz", "modality": "CT", "dataset": "one"}
    lines = [line | {"label": ["liver", "spleen"], "official_split": "test"}]
    lines += [line | {"label": ["spleen", "L1"], "image": "b.nii.gz", "orientation_code": "ASR"}]
    (tmp_path / "lists").mkdir()
    monkeypatch.chdir(tmp_path)  # the published paths are relative to the working directory
    data = write_lines(tmp_path / "lists/all.jsonl", lines)

    assert medloom.inspect(data).labels == {"liver": 1, "spleen": 2, "L1": 1}
    first, second = discover(DataSettings(sources=[str(data)])).cases
    assert (first.split, first.modalities, second.split) == ("test", ("ct",), None)
    reoriented = load_case(second)
    assert np.array_equal(reoriented.mask, mask.transpose(1, 2, 0))
    assert np.array_equal(reoriented.in_original_orientation(reoriented.mask), mask)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"modality": None}, "line 2: modality"),
        ({"label": ["a", "A", "b"]}, "a label twice"),
        ({"orientation_code": "RRS"}, "not an orientation"),
        ({"renorm_image": "gone.npy"}, "(line 2 of lines.jsonl) does not exist"),
        ({"renorm_y1x1z1_y2x2z2": [False]}, "for each label"),
        ({"renorm_y1x1z1_y2x2z2": [[20] * 6, False, False]}, "does not fit its scan"),
    ],
)
def test_a_broken_line_is_reported(tmp_path, change, cause):
    lines = [line_of(tmp_path, "converted"), line_of(tmp_path, "converted", 1) | change]
    result = medloom.inspect(write_lines(tmp_path / "lines.jsonl", lines))
    assert result.cases == 1
    assert cause in result.problems[0]["message"]


def test_a_modality_name_must_match_one_whole_word():
    names = ["CECT", "MR", "ADC", "MRI T2", "SPECT", "structural", "PET/CT", "CT (PET/CT)"]
    assert [*map(modality_name, names)] == [
        "ct",
        "mr",
        "mr",
        "mr",
        "spect",
        "structural",
        "pet_ct",
        "ct",
    ]


def test_the_published_terminology_files_are_read(tmp_path):
    (tmp_path / "umls_def.csv").write_text(
        'id,name,def\nC1,Liver,"Big, red."\nC1,Liver,"Big, red."\n'
    )
    (tmp_path / "umls_kg.csv").write_text("a,b,c\nLiver,Abdomen,lies in\n")
    entry = {"cleaned_definition": ["One.", "Two."], "synonyms": ["Hepar"], "citations": [1]}
    (tmp_path / "web.json").write_text(json.dumps({"LIVER": entry, "bare": {}}), "utf-16")

    statements, others = take_terms(DataSettings(sources=[str(tmp_path), "scans"]))

    assert others.sources == ("scans",)
    assert statements == [
        Statement("definition", "liver", "Big, red.", file="umls_def.csv"),
        Statement("relation", "liver", "abdomen", "lies in", "umls_kg.csv"),
        Statement("definition", "liver", "One.", file="web.json"),
        Statement("definition", "liver", "Two.", file="web.json"),
        Statement("synonym", "liver", "Hepar", file="web.json"),
    ]
    assert medloom.inspect(tmp_path).terms == 1
    with pytest.raises(medloom.UserError, match="holds terms, not scans"):
        medloom.train("hyspark-small", tmp_path, tmp_path / "run")
    (tmp_path / "web.json").write_text('{"liver": {"synonyms": "hepar"}}')
    with pytest.raises(medloom.UserError, match="must give 'liver' as"):
        medloom.inspect(tmp_path)


def test_a_held_out_term_is_in_no_training_row():
    held_out, trained = (
        next(f"t{n}" for n in range(99) if is_held_out(f"t{n}", ()) == is_held)
        for is_held in (1, 0)
    )
    held_out_row, training_row = (
        Statement("definition", held_out, "x"),
        Statement("definition", trained, "x"),
    )
    rows = [
        held_out_row,
        training_row,
        Statement("relation", trained, held_out, "in"),
        Statement("synonym", trained, held_out.upper()),
    ]
    assert split_statements(rows, ()) == ([training_row], [held_out_row])
    assert split_statements(rows, [held_out.upper()]) == (
        rows,
        [],
    )  # a mask label is never held out


def test_unrelated_json_is_not_read_as_terminology(tmp_path):
    save(tmp_path / "scans/a.nii.gz", phantom(0)[0])
    (tmp_path / "scans/notes.json").write_text('{"a": {"relations": 3}}')
    (tmp_path / "coco.json").write_text('{"categories": [{"synonyms": ["a"]}]}')
    assert medloom.inspect(tmp_path / "scans").cases == 1
    assert take_terms(DataSettings(sources=[str(tmp_path / "coco.json")]))[0] == []


def test_each_data_set_in_a_jsonl_file_is_split_separately(tmp_path):
    lines = []
    for n in range(22):
        (tmp_path / f"s{n}").mkdir()
        (tmp_path / f"s{n}/ct.nii.gz").touch()
        fields = (
            {"dataset": "given", "split": ["train", "test"][n]} if n < 2 else {"dataset": "free"}
        )
        lines.append({"image": f"s{n}/ct.nii.gz", "label": ["a"], "modality": "CT"} | fields)
    lines.append(lines[0] | {"label": ["b"]})
    discovered = discover(DataSettings(sources=[str(write_lines(tmp_path / "all.jsonl", lines))]))
    splits = [case.split for case in assign_splits(discovered.cases)]
    assert (splits[:2], {*splits[2:22]}, splits[22]) == (
        ["train", "test"],
        {"train", "val"},
        "train",
    )


def test_long_prompts_get_distinct_file_names(tmp_path):
    for last in "ab":
        (tmp_path / f"{file_name('é/' * 200 + last)}.probability.nii.gz").touch()
    assert len([*tmp_path.iterdir()]) == 2
