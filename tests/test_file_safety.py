"""No command loses a file that it did not write, or that was edited after it wrote it."""

import csv
import errno
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.data.cases import Case, Source
from medloom.data.discover import discover
from medloom.data.settings import DataSettings
from medloom.io import outputs
from medloom.io.drafts import NewFiles
from medloom.io.file_manifest import MANIFEST, Status
from medloom.io.files import parse_assignments, read_yaml
from medloom.io.outputs import OutputFolder
from medloom.tasks.classification.matching import match_rows

from support.commands import contents, run
from support.pictures import outline, picture, save_picture, write_table

STORED = Path(__file__).parent / "stored" / "v1"
SEGMENTER, CLASSIFIER = STORED / "flat", STORED / "classify"


@pytest.fixture
def study(tmp_path):
    """Three images, of which `new.png` has no mask yet."""
    for seed, name in enumerate(["a.png", "b.png", "new.png"]):
        image, mask = outline(seed)
        save_picture(tmp_path / "study" / "images" / name, image)
        if name != "new.png":
            save_picture(tmp_path / "study" / "labels" / name, mask)
    return tmp_path / "study"


def masks_of(data):
    cases = discover(DataSettings(sources=(str(data),))).cases
    return {case.name: case.mask and case.mask.parent.name for case in cases}


def correct(mask):
    pixels = np.array(Image.open(mask))
    pixels[:2] = 2 - pixels[:2] // 2
    return save_picture(mask, pixels).read_bytes()


def add_note(table):
    table.write_text(table.read_text().replace("\n", ",note\n"))
    return table.read_bytes()


def backups(folder, name):
    return sorted(path.read_bytes() for path in folder.glob(f"backup-*/{name}"))


def column(table, heading):
    return [row[heading] for row in csv.DictReader(table.read_text().splitlines())]


def write(folder, name, text, kind="evaluation"):
    with OutputFolder(folder, kind).writing(name) as path:
        path.write_text(text)


# The mechanism


@given(st.lists(st.sampled_from(["edit", "write a", "write b", "remove"]), max_size=8))
def test_every_edit_survives_any_later_calls_and_nothing_else_is_backed_up(steps):
    with tempfile.TemporaryDirectory() as name:
        file, edits = (folder := Path(name)) / "table.csv", set()
        write(folder, file.name, "write a")
        for number, step in enumerate(steps):
            if step == "edit":
                edits.discard(file.read_bytes() if file.exists() else None)
                # The size and the date stay the same, so that only the checksum tells.
                date = file.stat().st_mtime_ns if file.exists() else 0
                file.write_text(f"edit {number:02}")
                os.utime(file, ns=(date, date))
                edits.add(file.read_bytes())
            elif step == "remove":
                OutputFolder(folder, "evaluation").remove_stale()
            else:
                write(folder, file.name, step)
        kept = [path.read_bytes() for path in folder.rglob(file.name)]
        assert sorted(text for text in kept if text.startswith(b"edit")) == sorted(edits)
        assert {*backups(folder, file.name)} <= edits


def test_a_file_that_appears_during_the_work_or_is_another_command_s_is_refused(tmp_path):
    out = OutputFolder(tmp_path, "comparison")
    out.check(["plot.svg"])
    with (
        pytest.raises(medloom.UserError, match=r"plot\.svg exists"),
        out.writing("plot.svg") as path,
    ):
        path.write_text("ours")
        (tmp_path / "plot.svg").write_text("mine")
    assert contents(tmp_path) == {tmp_path / "plot.svg": b"mine"}

    write(tmp_path, "report.html", "scores", kind="evaluation")
    with pytest.raises(medloom.UserError, match="not an earlier comparison"):
        out.check(["report.html"])
    out.remove_stale()
    assert (tmp_path / "report.html").read_text() == "scores"


@pytest.mark.parametrize("step", ["medloom.io.outputs.FileManifest.add", "pathlib.Path.replace"])
def test_a_kill_at_any_step_leaves_a_file_that_the_next_call_knows(tmp_path, monkeypatch, step):
    def kill(*_):
        raise KeyboardInterrupt

    write(tmp_path, "a.csv", "first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, kill)
        write(tmp_path, "a.csv", "second")
    with (tmp_path / MANIFEST).open("a") as manifest:
        manifest.write('{"name": "cut sh')
    for text in ("third", "fourth"):
        assert OutputFolder(tmp_path, "evaluation").status("a.csv") is Status.UNCHANGED
        write(tmp_path, "a.csv", text)


def test_the_reports_of_an_earlier_release_are_backed_up_and_replaced(tmp_path):
    (tmp_path / "trials").mkdir()
    old = {"comparison.json": "{}", "report.html": "<title>Did pre-training help? · medloom"}
    for name, text in (old | {"notes.txt": "mine"}).items():
        (tmp_path / name).write_text(text)
    for name, text in old.items():
        write(tmp_path, name, "new", kind="comparison")
        assert backups(tmp_path, name) == [text.encode()]
    with pytest.raises(medloom.UserError, match="not an earlier comparison"):
        write(tmp_path, "notes.txt", "new", kind="comparison")


# predict


def test_a_user_s_files_are_replaced_only_with_overwrite_and_inputs_never(study, capsys):
    write_table(study / "labels" / "volumes.csv", "case,label,volume_ml", "a,liver,3")
    command, before = ("predict", SEGMENTER, study / "images", "--out"), contents(study)
    for flags, culprit in [
        ([study / "labels"], "a.png exists"),
        ([study / "images", "--overwrite"], "but an input"),
    ]:
        outcome = run(capsys, *command, *flags)
        assert outcome.status == 2 and culprit in outcome.err and contents(study) == before
    with pytest.raises(medloom.UserError, match=r"volumes\.csv exists.*--overwrite"):
        medloom.predict(SEGMENTER, study / "images" / "new.png", study / "labels")

    assert run(capsys, *command, study / "labels", "--overwrite").status == 0
    assert {*column(study / "labels" / "volumes.csv", "case")} == {"a", "b", "new"}
    assert not [*study.rglob("backup-*")]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_corrected_mask_stays_or_moves_to_a_backup(study, tmp_path, capsys, has_checksums):
    scans, out = study / "images", tmp_path / "out"
    medloom.predict(SEGMENTER, scans, out, separate=True)
    if not has_checksums:  # as earlier releases left it
        for name in (MANIFEST, "review.csv", "review.html"):
            (out / name).unlink()
    label = min(out.glob("a/*.png")).relative_to(out).as_posix()
    edited = {"a.png": correct(out / "a.png"), label: correct(out / label)}

    assert medloom.predict(SEGMENTER, scans, out, separate=True).kept == 3
    assert (out / "a.png").read_bytes() == edited["a.png"] and not [*out.glob("backup-*")]
    assert ("Keeping 2 edited masks" in capsys.readouterr().err) == has_checksums

    medloom.predict(SEGMENTER, scans, out, tta=True)
    assert backups(out, label) == [edited[label]] and not (out / label).exists()
    assert edited["a.png"] in [path.read_bytes() for path in out.rglob("a.png")]
    assert "Its backup is" in capsys.readouterr().err
    assert bool([*out.glob("backup-*/b/*")]) != has_checksums

    predicted = medloom.predict(SEGMENTER, scans, out, tta=True, overwrite=True).masks["b"]
    original, _ = predicted.read_bytes(), correct(predicted)
    assert medloom.predict(SEGMENTER, scans, out, tta=True, overwrite=True).kept == 2
    assert predicted.read_bytes() == original


@pytest.mark.parametrize(
    ("model", "name"), [(SEGMENTER, "volumes.csv"), (CLASSIFIER, "predictions.csv")]
)
def test_a_note_in_a_table_stays_until_the_table_changes(study, tmp_path, model, name):
    a, b, new = sorted((study / "images").iterdir())
    medloom.predict(model, [a, b], out := tmp_path / "out")
    noted = add_note(out / name)
    medloom.predict(model, a, out)
    assert (out / name).read_bytes() == noted
    medloom.predict(model, new, out)
    assert backups(out, name) == [noted] and "new" in (out / name).read_text()


def test_rows_that_other_options_would_drop_are_backed_up(study, tmp_path, capsys):
    medloom.predict(CLASSIFIER, study / "images", out := tmp_path / "out")
    whole = (out / "predictions.csv").read_bytes()
    medloom.predict(CLASSIFIER, study / "images" / "a.png", out, tta=True)
    assert "had the predictions of 2 scans" in capsys.readouterr().err
    assert len(column(out / "predictions.csv", "image")) == 1
    medloom.predict(CLASSIFIER, study / "images", out)  # this drops no row
    assert backups(out, "predictions.csv") == [whole]


@pytest.mark.parametrize(
    ("model", "table", "heading"),
    [(SEGMENTER, "volumes.csv", "case"), (CLASSIFIER, "predictions.csv", "image")],
)
def test_two_calls_at_once_lose_nothing(tmp_path, monkeypatch, model, table, heading):
    for seed in range(4):
        save_picture(tmp_path / f"site{seed // 2}" / f"{seed % 2}.png", outline(seed)[0])
    out, is_waiting, writing = tmp_path / "out", threading.Event(), OutputFolder.writing

    def write_once_the_other_waits(*arguments):
        assert is_waiting.wait(60)
        return writing(*arguments)

    monkeypatch.setattr(outputs, "note", lambda _: is_waiting.set())
    monkeypatch.setattr(OutputFolder, "writing", write_once_the_other_waits)
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda n: medloom.predict(model, tmp_path / f"site{n}", out), range(2))]
    assert len({*column(out / table, heading)}) == 4
    assert len([*out.rglob("*.png")]) == (4 if model == SEGMENTER else 0)


@pytest.mark.parametrize("fault", ["under a file", "read-only", "name too long"])
@pytest.mark.parametrize(
    "call",
    [
        lambda out: medloom.predict("no model", "no scans", out),
        lambda out: medloom.embed("no model", "no scans", out / "a.npz"),
        lambda out: medloom.export("no model", "onnx", out / "a.onnx"),
        lambda out: medloom.import_checkpoint("byol", "no checkpoint", out),
        lambda out: medloom.demo(out),
    ],
)
def test_an_unusable_out_is_refused_before_any_work(tmp_path, monkeypatch, call, fault):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    (tmp_path / "under a file").touch()
    if fault == "read-only":
        monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(medloom.UserError, match="Choose another --out"):
        call(tmp_path / fault / ("x" * 300 if fault == "name too long" else "out"))
    assert [path.name for path in tmp_path.iterdir()] == ["under a file"]


def test_a_call_that_writes_nothing_leaves_no_folder(tmp_path):
    (broken := tmp_path / "a.png").write_bytes(b"no image")
    with pytest.raises(medloom.UserError, match="Nothing was written"):
        medloom.predict(SEGMENTER, broken, tmp_path / "new" / "out")
    assert [*tmp_path.iterdir()] == [broken]


# Reading the data


def test_a_prediction_among_true_masks_counts_only_once_it_is_corrected(study, tmp_path, capsys):
    medloom.predict(SEGMENTER, study / "images" / "new.png", study / "labels")
    copy = shutil.copytree(study, tmp_path / "copy", copy_function=shutil.copy)  # with new dates
    for data in (study, copy):
        assert masks_of(data) == {"a": "labels", "b": "labels", "new": None}
        assert "Leaving out 1 file" in capsys.readouterr().err
        correct(data / "labels" / "new.png")
        assert masks_of(data) == {"a": "labels", "b": "labels", "new": "labels"}
    warnings = "\n".join(medloom.evaluate(SEGMENTER, study, split="all").warnings)
    assert "1 of these 3 cases began as a prediction" in warnings and "fewer than 5" in warnings


@pytest.mark.parametrize("name", [".", "predicted", "masks"])
def test_outputs_corrections_and_backups_in_the_data_never_become_scans(study, name):
    medloom.predict(SEGMENTER, study, out := study / name)
    correct(out / "a.png")
    medloom.predict(SEGMENTER, study, out, separate=True)
    correct(out / "b.png")
    OutputFolder(out, "prediction").back_up("b.png", "was edited")
    medloom.predict(CLASSIFIER, study, study)
    add_note(study / "predictions.csv")
    write(study, "cases.csv", "case,patient,split\na,p,test\n")
    with OutputFolder(study / "compared", "comparison").writing("plot.png") as path:
        save_picture(path, picture(0))

    assert masks_of(study) == {"a": "labels", "b": "labels", "new": None}
    assert not medloom.inspect(study).splits


def test_names_alone_do_not_make_a_user_s_files_medloom_s(study):
    write_table(study / "labels" / "volumes.csv", "case,label,volume_ml")
    (study / "labels" / "labels.json").write_text('{"1": "roof", "2": "door"}')
    assert medloom.inspect(study).labels == {"roof": 2, "door": 2}
    write_table(study / "predictions.csv", "image,label", "images/a.png,cyst")
    assert medloom.inspect(study).labels == {"cyst": 1}


def test_a_user_s_identical_label_names_stay_theirs(study):
    names = medloom.load(SEGMENTER).labels
    lines = ", ".join(f'"{value}": "{name}"' for value, name in names.items())
    (file := study / "labels" / "labels.json").write_text(text := f"{{{lines}}}")
    medloom.predict(SEGMENTER, study / "images" / "new.png", study / "labels")
    assert file.read_text() == text and [*medloom.inspect(study).labels] == [*names.values()]


def test_the_label_names_of_predict_apply_only_to_its_own_masks(study):
    names = [*medloom.load(SEGMENTER).labels.values()]
    table = write_table(study / "all.tsv", "image\tmask", "images/a.png\tlabels/a.png")
    medloom.predict(SEGMENTER, study / "images" / "new.png", study)
    assert [*medloom.inspect(table).labels] == ["1", "2"] != names
    write_table(table, "image\tmask", "images/new.png\tnew.png")
    assert [*medloom.inspect(table).labels] == names

    table.unlink()
    medloom.predict(SEGMENTER, study / "images" / "new.png", study / "labels")
    assert medloom.inspect(study).labels == {"1": 2, "2": 2}


def test_a_bare_name_that_another_split_shares_is_not_scored(tmp_path):
    for seed, image in enumerate(["train/a/0.png", "test/a/0.png", "test/b/1.png"]):
        save_picture(tmp_path / "data" / image, picture(seed))
    write_table(tmp_path / "predictions.csv", "image,a,b", "0.png,1,0", "1.png,0,1")
    with pytest.raises(medloom.UserError, match="could be any of 2 images"):
        medloom.evaluate(predictions=tmp_path, data=tmp_path / "data")


def test_predictions_can_still_be_named_as_data(study, tmp_path):
    medloom.predict(SEGMENTER, study, study / "predicted")
    table = write_table(
        tmp_path / "t.csv", "image,mask", "study/images/a.png,study/predicted/a.png"
    )
    assert masks_of(table) == {"a": "predicted"}
    assert [*masks_of(study / "predicted")] == ["a", "b", "new"]


def test_an_unreadable_folder_is_named_and_costs_only_its_scans(study, monkeypatch, capsys):
    hidden = save_picture(study / "images" / "private" / "c.png", picture(0)).parent

    def scandir(path, allowed=os.scandir):
        if Path(path) == hidden:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return allowed(path)

    monkeypatch.setattr(os, "scandir", scandir)
    outcome = run(capsys, "inspect", study)
    assert "3 " in outcome.out and [*masks_of(study)] == ["a", "b", "new"]
    assert "private cannot be read (Permission denied)" in outcome.out + outcome.err


# The rows of predictions.csv

IMAGES = ["test/benign/0.png", "test/malignant/0.png", "test/benign/1.png", "train/benign/0.png"]


def match(root, rows, scored=2, known=4):
    source = Source(root, classes=("benign", "malignant"))
    cases = [Case(source, (root / image,), (), image, image) for image in IMAGES]
    return match_rows(root / "out" / "predictions.csv", rows, cases[:scored], cases[:known])


@pytest.mark.parametrize("prefix", ["", "../", "/moved/from/here/", "C:\\Users\\me\\data\\"])
def test_rows_are_matched_by_the_longest_ending_of_their_paths(tmp_path, prefix):
    rows = [prefix + image for image in reversed(IMAGES)]
    assert match(tmp_path, rows) == match(tmp_path, rows, known=0) == [3, 2]


@pytest.mark.parametrize(
    ("rows", "known", "cause"),
    [
        (["/old/train/benign/0.png"], 0, "is of another image"),
        (["/old/test/malignant/0.png"], 0, "is of another image"),
        (["/old/train/benign/0.png"], 4, "0.png: no row"),
        (["0.png"], 4, "could be any of 3 images"),
        (["benign/0.png"], 4, "could be any of 2 images"),
        (["/one/test/benign/0.png", "/two/test/benign/0.png"], 4, "2 rows"),
    ],
)
def test_an_ambiguous_or_contradictory_row_is_refused(tmp_path, rows, known, cause):
    with pytest.raises(medloom.UserError, match=cause):
        match(tmp_path, rows, scored=1, known=known)


def test_a_row_whose_file_still_exists_matches_only_a_copy_of_it(tmp_path):
    for root, seed in {"data": 0, "copy": 0, "other": 1}.items():
        save_picture(tmp_path / root / IMAGES[0], picture(seed))
    assert match(tmp_path / "data", [str(tmp_path / "copy" / IMAGES[0])], scored=1) == [0]
    with pytest.raises(medloom.UserError, match="is of another image"):
        match(tmp_path / "data", [str(tmp_path / "other" / IMAGES[0])], scored=1)


# Other commands, and settings


def test_edited_embeddings_move_to_a_backup(study, tmp_path):
    first = medloom.embed(CLASSIFIER, study, file := tmp_path / "e.npz").embeddings
    np.savez(file, embeddings=first * 2, paths=["a"])
    edited = file.read_bytes()
    for _ in range(2):
        np.testing.assert_array_equal(medloom.embed(CLASSIFIER, study, file).embeddings, first)
    assert backups(tmp_path, "e.npz") == [edited]


@pytest.mark.parametrize("names", [(), ("net.onnx", "net.json")])
def test_a_killed_export_can_be_repeated_unless_its_files_were_edited(tmp_path, monkeypatch, names):
    def export(folder):
        with NewFiles(folder, names).drafting() as draft:
            for name in ("net.onnx", "net.json"):
                (draft / name).write_text(name)

    def copy_as_if_killed(source, target, copy=shutil.copyfile):
        if source.suffix == ".onnx":
            for name in ("killed", "edited"):
                shutil.copytree(tmp_path / "out", tmp_path / name, copy_function=copy)
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_as_if_killed)
        export(tmp_path / "out")
    assert [path.name for path in tmp_path.glob("killed/net*")] == ["net.json"]
    export(tmp_path / "killed")
    assert sorted(path.name for path in tmp_path.glob("killed/*")) == ["net.json", "net.onnx"]
    (tmp_path / "edited" / "net.json").write_text("mine")
    for name in ("edited", "out"):
        with pytest.raises(medloom.UserError, match="exists already"):
            export(tmp_path / name)


def test_a_second_demo_keeps_edited_data(tmp_path, monkeypatch):
    def write_data(folder):
        return [write_table(folder / name, "demo") for name in ("cases.csv", "scan")][-1]

    def stop(_):
        raise KeyboardInterrupt

    demo = import_module("medloom.commands.demo")
    monkeypatch.setattr(demo, "write_demo_data", write_data)
    monkeypatch.setattr(demo, "inspect", stop)
    for edit in (lambda path: path.write_text("mine"), lambda _: None):
        with pytest.raises(KeyboardInterrupt):
            medloom.demo(tmp_path)
        edit(tmp_path / "brain" / "cases.csv")
    assert (tmp_path / "brain" / "cases.csv").read_text() == "mine"


def test_clearing_the_cache_keeps_a_user_s_file_among_its_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDLOOM_CACHE", str(tmp_path))
    (folder := tmp_path / "medloom-images").mkdir()
    for name in ("0123456789abcdef" * 2, "notes.txt"):
        (folder / name).write_text("12345")
    assert medloom.cache(clear=True).cleared_bytes == 5
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nsteps: 2\nseed: 1", "seed is given twice, in line 1 and in line 3"),
        (
            "a: {lr: 1}\nb:\n  c:\n    lr: 1\n    'lr': 2",
            "lr is given twice, in line 4 and in line 5",
        ),
    ],
)
def test_a_yaml_key_given_twice_is_refused(tmp_path, text, cause):
    with pytest.raises(medloom.UserError, match=cause):
        read_yaml(write_table(tmp_path / "recipe.yaml", text))


def test_a_key_may_be_set_twice_only_to_the_same_value():
    assert parse_assignments(["seed=1", "seed=1"]) == {"seed": "1"}
    for assignments in (["seed=1", "seed=2"], ["optimizer={lr: 1, lr: 2}"]):
        with pytest.raises(medloom.UserError, match="twice"):
            parse_assignments(assignments)
