"""What `evaluate` gives a clinical paper: calibration, subgroups, paired differences and files."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import medloom
from medloom.engine.trainer import Trainer

from support import pictures, reports
from support.commands import run
from support.phantoms import save
from support.reports import read_rows, write_rows

SPLITS = ["train"] * 24 + ["val"] * 48 + ["test"] * 48


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """An eighth of the images have a finding, which is a faint red disc."""
    folder, rows = tmp_path_factory.mktemp("clinic"), []
    for index, split in enumerate(SPLITS):
        is_ill, rng = int(index % 8 == 0), np.random.default_rng(index)
        colour = np.clip(rng.normal([120 + 50 * is_ill, 120, 120], 25), 0, 255)
        image = pictures.save_picture(folder / f"{index}.png", pictures.picture(index, colour))
        row = {"image": image.name, "patient": f"p{index}", "split": split, "cyst": is_ill}
        rows.append(row | {"Sex": "FfM"[index % 3], "age": "" if index == 80 else 20 + index // 2})
    return write_rows(folder / "table.csv", rows)


@pytest.fixture(scope="module")
def classifier(table, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("calibrated"), pictures.TINY["classify-small"]
    return medloom.train(
        "classify-small", table, out, steps=10, set=settings | {"validate_every": 10}
    )


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def write_scores(folder, scores, label=None):
    """Writes another tool's predictions of the finding."""
    folder.mkdir()
    rows = [{"image": f"{n}.png", "label": label[n] if label else ""} for n in range(len(scores))]
    write_rows(
        folder / "predictions.csv", [r | {"cyst": p} for r, p in zip(rows, scores, strict=True)]
    )
    return folder


def test_a_copied_model_carries_its_calibration_and_threshold(classifier, table, tmp_path):
    model = shutil.copytree(classifier.model, tmp_path / "model")
    medloom.predict(model, table, tmp_path / "labels")
    rows, truth = read_rows(tmp_path / "labels/predictions.csv"), column(read_rows(table), "cyst")
    probabilities, result = column(rows, "cyst"), medloom.evaluate(model, table)

    assert probabilities[24:72].mean() == pytest.approx(1 / 8, abs=0.02)
    chosen = probabilities >= result.labels["cyst"]["threshold"]
    assert [row["label"] == "cyst" for row in rows] == chosen.tolist() and chosen.any()
    assert (result.split, result.warnings, result.cross_fitted) == ("test", [], {})
    expected = balanced_accuracy_score(truth[72:], chosen[72:])
    assert result.metrics["balanced_accuracy"] == pytest.approx(expected)
    from_file = medloom.evaluate(predictions=tmp_path / "labels", data=table)
    assert from_file.metrics == pytest.approx(result.metrics)


def test_the_module_s_logits_are_the_calibrated_ones(classifier, table):
    model, image = medloom.load(classifier.model), table.parent / "0.png"
    logit = model.network.head(torch.from_numpy(model.embed(image)))
    assert logit.sigmoid().item() == pytest.approx(model.predict(image)["cyst"], abs=1e-6)


def test_scores_on_the_fitted_cases_are_flagged_everywhere(classifier, table, tmp_path, capsys):
    outcome = run(
        capsys,
        "evaluate",
        classifier.run,
        "--data",
        table,
        "--split=val",
        "--json",
        "--out",
        tmp_path,
    )
    result, flag = json.loads(outcome.out), "was fitted on 48 of these 48 cases"
    documents = [tmp_path / "report.html", classifier.report, classifier.model / "README.md"]
    texts = [outcome.err, *result["warnings"], *classifier.warnings]
    assert all(flag in text for text in (*texts, *(path.read_text() for path in documents)))
    assert len(texts) == 3 and result["cross_fitted"]["metrics"].keys() >= {"ece", "sensitivity"}
    assert classifier.metrics["val_accuracy"] == pytest.approx(result["metrics"]["accuracy"])


def test_saved_predictions_lead_back_to_their_model_s_training_cases(classifier, table, tmp_path):
    medloom.predict(classifier.run, table, tmp_path / "labels")
    unsplit = [
        {"image": table.parent / row["image"], "cyst": row["cyst"]} for row in read_rows(table)
    ]
    result = medloom.evaluate(
        predictions=tmp_path / "labels", data=write_rows(tmp_path / "all.csv", unsplit)
    )
    assert "the model was trained on 24 of these 120 scans" in result.warnings[0]


def test_a_stopped_run_says_so_in_its_card_and_its_scores(table, tmp_path, monkeypatch):
    def interrupting(self, batches, step, steps, take_step=Trainer.take_step):
        if step == 1:
            raise KeyboardInterrupt
        return take_step(self, batches, step, steps)

    monkeypatch.setattr(Trainer, "take_step", interrupting)
    settings = pictures.TINY["classify-small"] | {"validate_every": 9}
    with pytest.raises(KeyboardInterrupt):
        medloom.train("classify-small", table, tmp_path, steps=9, save_every=1, set=settings)
    assert "stopped early" in (tmp_path / "model/README.md").read_text()
    assert "from step 1 of 9" in medloom.evaluate(tmp_path, table).warnings[0]


@pytest.mark.usefixtures("reports")
def test_zero_shot_prompts_are_calibrated_unless_they_are_reworded(tmp_path, capsys):
    table = reports.write_reports(tmp_path / "data", train=8, val=24)
    trained = medloom.train(
        "ace-lora-small", table, tmp_path / "run", steps=1, set=reports.TINY["ace-lora-small"]
    )
    images = [row["image"] for row in read_rows(table)[8:]]
    model = medloom.load(trained.model)
    alone = [row["Mole"] for row in model.predict(images, prompt="Mole")]
    assert np.mean(alone) == pytest.approx(1 / 4, abs=0.03)
    assert [row["mole"] for row in model.predict(images)] == pytest.approx(alone, abs=1e-5)
    capsys.readouterr()
    model.predict(images[0], prompt="mole=a dark spot")
    assert "no calibration for 1 prompt" in capsys.readouterr().err
    result = medloom.evaluate(trained.model, table, by="cyst", against=trained.model)
    assert result.groups["cyst"]["1"]["metrics"].keys() >= {"recall_at_10", "specificity"}
    assert {entry["difference"] for entry in result.against.values()} == {0}


def test_subgroups_are_scored_alone_and_numbers_get_bands(table, tmp_path):
    scores, rows = np.random.default_rng(0).random(120), read_rows(table)[72:]
    folder = write_scores(tmp_path / "tool", scores)
    result = medloom.evaluate(
        predictions=folder, data=table, by=["sex", "age"], out=tmp_path / "out"
    )

    women = np.array([row["Sex"] != "M" for row in rows])
    assert {value: group["cases"] for value, group in result.groups["sex"].items()} == {
        "F": 32,
        "M": 16,
    }
    expected = roc_auc_score(column(rows, "cyst")[women], scores[72:][women])
    assert result.groups["sex"]["F"]["metrics"]["auroc"] == pytest.approx(expected)
    assert [*result.groups["age"]][:2] == ["under 60", "60 to under 65"]
    banded = medloom.evaluate(predictions=folder, data=table, by="age:70").groups["age"]
    assert {value: group["cases"] for value, group in banded.items()} == {
        "under 70": 27,
        "70 or more": 20,
        "(missing)": 1,
    }
    assert [row["Sex"] for row in read_rows(tmp_path / "out/cases.csv")] == [r["Sex"] for r in rows]
    with pytest.raises(medloom.UserError, match=r"no column Sx\. Did you mean Sex"):
        medloom.evaluate(predictions=folder, data=table, by="Sx")


def test_a_label_column_that_holds_the_ground_truth_is_not_taken_as_predictions(table, tmp_path):
    truth = ["cyst" * int(row["cyst"]) for row in read_rows(table)]
    folder = write_scores(tmp_path / "tool", np.linspace(0, 0.4, 120), truth)
    assert medloom.evaluate(predictions=folder, data=table).metrics["sensitivity"] == 0


def test_a_model_is_compared_with_another_tool_on_the_same_cases(classifier, table, tmp_path):
    truth = column(read_rows(table), "cyst")
    wrong = write_scores(tmp_path / "tool", 0.9 - 0.8 * truth)
    result = medloom.evaluate(classifier.run, table, against=wrong)
    assert result.against["auroc"]["difference"] == pytest.approx(result.metrics["auroc"])
    assert (
        result.against["brier"]["difference"] < 0 and result.against["brier"]["verdict"] == "better"
    )
    reverse = medloom.evaluate(predictions=wrong, data=table, split="train", against=classifier.run)
    assert any(
        text.startswith("for --against, the model was trained on 24") for text in reverse.warnings
    )


@pytest.mark.usefixtures("rendered")
def test_masks_get_a_paired_difference_lesion_counts_and_files_for_a_paper(tmp_path):
    label = "<b>=$x$"
    for n in range(6):
        truth = np.zeros((20, 16, 12), np.uint8)
        truth[2:8, 2:8, 2 : 6 + n], truth[14:16, 10:12, 2:4] = 1, 1
        ours, theirs = truth.copy(), truth * (n > 0)
        ours[14:], ours[18, 1, 10], theirs[2:6] = 0, n % 2, 0
        save(tmp_path / f"data/images/{n}.nii", np.random.default_rng(n).random(truth.shape))
        for folder, mask in {"data/labels": truth, "ours": ours, "theirs": theirs}.items():
            save(tmp_path / folder / f"{n}.nii", mask.astype(np.uint8))
    (tmp_path / "data/labels.json").write_text(json.dumps({"1": label}))
    out, data = tmp_path / "out", tmp_path / "data"

    result = medloom.evaluate(
        predictions=tmp_path / "ours", data=data, against=tmp_path / "theirs", out=out
    )

    other = medloom.evaluate(predictions=tmp_path / "theirs", data=data)
    dices = [column(side.per_case, "dice") for side in (result, other)]
    expected = stats.ttest_rel(*dices).confidence_interval()
    assert result.against["dice"]["interval"] == pytest.approx(tuple(expected))
    assert result.against["dice"]["verdict"] == "better"
    scores = result.labels[label]
    assert (scores["lesion_f1"], scores["false_positives_per_scan"]) == pytest.approx(
        (12 / 21, 0.5)
    )
    assert scores["volume_bias"] == pytest.approx(-0.0075)
    assert scores["median_dice"] == pytest.approx(np.median(dices[0]))
    distances = column(other.per_case, "hd95")
    assert other.metrics["hd95_detected"] == pytest.approx(distances[1:].mean())
    overall = {r["metric"]: r for r in read_rows(out / "evaluation-metrics.csv") if not r["name"]}
    assert float(overall["dice"]["low"]) == result.against["dice"]["interval"][0]
    assert read_rows(out / "evaluation-scores.csv")[0]["Label"] == label
    [plot] = out.glob("evaluation-bland-altman*.svg")
    assert label in "".join(ElementTree.parse(plot).getroot().itertext())


@pytest.mark.parametrize("name", ["report.html", "cases.csv", "evaluation-scores.csv"])
def test_a_user_s_file_is_refused_and_an_edited_one_is_kept(table, tmp_path, name):
    folder, out = write_scores(tmp_path / "tool", np.linspace(0, 1, 120)), tmp_path / "out"
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(medloom.UserError, match="not an earlier evaluation"):
        medloom.evaluate(predictions=folder, data=table, out=out)
    (out / name).unlink()
    medloom.evaluate(predictions=folder, data=table, out=out)
    (out / name).write_text("edited")
    medloom.evaluate(predictions=folder, data=table, split="val", out=out)
    assert [path.read_text() for path in out.glob(f"backup-*/{name}")] == ["edited"]


def test_two_classes_have_subgroups_and_differences_for_each_class(table, tmp_path):
    rows = [row | {"image": table.parent / row["image"]} for row in read_rows(table)[72:]]
    data = [{"label": "ill" if row.pop("cyst") == "1" else "well"} | row for row in rows]
    scores = np.random.default_rng(1).random((2, len(rows)))
    for name, values in zip("ab", scores, strict=True):
        (tmp_path / name).mkdir()
        lines = (
            {"image": r["image"], "ill": p, "well": 1 - p}
            for r, p in zip(rows, values, strict=True)
        )
        write_rows(tmp_path / name / "predictions.csv", [*lines])
    result = medloom.evaluate(
        predictions=tmp_path / "a",
        data=write_rows(tmp_path / "data.csv", data),
        by=["sex", "age:60", "age:70"],
        against=tmp_path / "b",
        out=tmp_path / "out",
    )

    ill, men = (
        np.array([row[key] == value for row in data])
        for key, value in (("label", "ill"), ("Sex", "M"))
    )
    of_men = result.label_groups["ill"]["sex"]["M"]["metrics"]
    assert of_men["specificity"] == pytest.approx((scores[0] < 0.5)[men & ~ill].mean())
    first, second = (scores >= 0.5)[:, ill].mean(1)
    assert result.label_against["ill"]["sensitivity"]["difference"] == pytest.approx(first - second)
    assert [*result.groups] == ["sex", "age", "age:70"] and "Subgroups by label" in str(result)
    numbers = read_rows(tmp_path / "out/evaluation-metrics.csv")
    assert {(row["low"], row["high"]) for row in numbers if row["metric"] == "ece"} == {("", "")}
    assert {"by sex for ill", "difference"} <= {row["scope"] for row in numbers}


def test_a_label_column_that_no_threshold_gives_is_ignored_with_a_warning(table, tmp_path):
    scores = np.linspace(0, 1, 120)
    labels = ["cyst" if n == 73 or score > 0.9 else "" for n, score in enumerate(scores)]
    folder = write_scores(tmp_path / "tool", scores, labels)
    [warning] = medloom.evaluate(predictions=folder, data=table).warnings
    assert "`label` of the predictions is ignored" in warning and "35 predicted labels" in warning
