"""Training a classifier, and running `predict` and `evaluate` with it."""

import csv
import json
import shutil

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import medloom

from support.commands import metrics_of, model_bytes, run, weights_of
from support.phantoms import INPUTS, phantom, save
from support.pictures import COLOURS, TINY, picture, save_picture, write_pictures, write_table

NO_UPDATE = {"optimizer.lr": 1e-30, "steps": 1, "precision": "fp32", "batch_size": 4}


def rows_of(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines()))


def train(data, out, init=None, **settings):
    settings = TINY["classify-small"] | {"validate_every": 999} | settings
    return medloom.train("classify-small", data, out, init=init, set=settings).run


@pytest.fixture(scope="module")
def classifier(pictures, tmp_path_factory):
    return train(pictures, tmp_path_factory.mktemp("classifier"), steps=60)


def test_it_learns_and_every_interface_gives_the_same_probabilities(classifier, pictures, tmp_path):
    medloom.predict(classifier, pictures, tmp_path, precision="fp32")

    rows, input_rows = rows_of(tmp_path / "predictions.csv"), rows_of(pictures)
    assert list(rows[0]) == ["image", "label", *COLOURS]
    assert [row["label"] for row in rows] == [row["dx"] for row in input_rows]
    path, model = (
        pictures.parent / input_rows[-1]["image"],
        medloom.load(classifier, precision="fp32"),
    )
    expected = {name: float(rows[-1][name]) for name in COLOURS}
    for probabilities in model.predict([path, Image.open(path), np.asarray(Image.open(path))]):
        assert probabilities == pytest.approx(expected, abs=1e-5)
    validation_row = rows_of(classifier / "validation.csv")[-1]
    assert {
        name: float(validation_row[f"probability/{name}"]) for name in COLOURS
    } == pytest.approx(expected, abs=1e-5)


def test_evaluate_matches_scikit_learn_and_reports_the_misclassified_cases(
    classifier, pictures, tmp_path, capsys
):
    table = shutil.copytree(pictures.parent, tmp_path / "data") / pictures.name
    table.write_text(table.read_text().replace("case24.png,cyst", "case24.png,scar"))

    outcome = run(
        capsys, "evaluate", classifier, "--data", table, "--json", "--out", tmp_path / "out"
    )

    result, rows = json.loads(outcome.out), rows_of(tmp_path / "out" / "cases.csv")
    truth = [row["true_label"] for row in rows]
    probabilities = [[float(row[f"probability/{name}"]) for name in COLOURS] for row in rows]
    assert (result["task"], result["split"], result["cases"]) == ("labels", "val", 12)
    assert result["metrics"]["accuracy"] == pytest.approx(11 / 12)
    assert result["metrics"]["auroc"] == pytest.approx(
        roc_auc_score(np.array(truth)[:, None] == [*COLOURS], probabilities)
    )
    predicted = [row["predicted_label"] for row in rows]
    assert result["metrics"]["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(truth, predicted)
    )
    assert all(
        low < result["metrics"][key] <= high for key, (low, high) in result["intervals"].items()
    )
    assert result["labels"]["scar"]["sensitivity"] == pytest.approx(4 / 5)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<td>scar</td><td>1</td><td>0</td><td>4</td>" in page
    assert "1 of 12 cases" in page and "True: scar" in page and page.count("data:image/png") == 3

    medloom.predict(classifier, table, tmp_path / "labels")
    from_file = medloom.evaluate(predictions=tmp_path / "labels", data=table)
    assert from_file.metrics == pytest.approx(result["metrics"])


def test_a_class_that_the_model_lacks_is_scored_as_never_predicted(classifier, pictures, tmp_path):
    table = shutil.copytree(pictures.parent, tmp_path / "data") / pictures.name
    table.write_text(table.read_text().replace("scar", "wound"))
    scores = medloom.evaluate(classifier, table).metrics
    assert (scores["accuracy"], scores["balanced_accuracy"]) == pytest.approx((2 / 3, 2 / 3))
    with pytest.raises(medloom.UserError, match="is not a folder"):
        medloom.evaluate(predictions=table, data=table)


def test_external_predictions_must_cover_every_case(pictures, tmp_path):
    lines = [f"case{n}.png,0.2,0.3,0.5" for n in range(24, 36)]
    write_table(tmp_path / "predictions.csv", "image,Cyst,Mole,Scar", *lines)
    scores = medloom.evaluate(predictions=tmp_path, data=pictures).metrics
    assert (scores["accuracy"], scores["auroc"]) == pytest.approx((1 / 3, 0.5))
    for changed, cause in [
        (lines[1:], "no row, or several, for 1 case"),
        (["a.png,3,0,0"], "'3' in row 2"),
    ]:
        write_table(tmp_path / "predictions.csv", "image,cyst,mole,scar", *changed)
        with pytest.raises(medloom.UserError, match=cause):
            medloom.evaluate(predictions=tmp_path, data=pictures)


def test_multi_label_classes_are_learnt_independently_and_their_names_are_escaped(tmp_path):
    lines = ["image,=red,<b>blue,split"]
    for n in range(48):
        red, blue = n % 2, n // 2 % 2
        save_picture(tmp_path / f"{n}.png", picture(n, (20 + 220 * red, 120, 20 + 220 * blue)))
        # Most red discs are labelled uncertain. If they counted as negatives, red would be missed.
        uncertain = red and 8 <= n < 36
        lines.append(
            f"{n}.png,{-1 if uncertain else red},{blue or ''},{'train' if n < 40 else 'val'}"
        )
    table = write_table(tmp_path / "table.csv", *lines)
    out = train(table, tmp_path / "run", steps=120, balance=0)

    result = medloom.predict(out, [tmp_path / f"{n}.png" for n in range(40, 44)], tmp_path / "out")

    assert list(result.labels.values()) == ["", "=red", "<b>blue", "=red;<b>blue"]
    assert "\n" in (text := (tmp_path / "out" / "predictions.csv").read_text()) and ",=" not in text
    assert "<b>blue" not in (out / "report.html").read_text()
    assert medloom.evaluate(out, table).metrics["auroc"] == 1


def test_predict_names_broken_files_and_overwrites_only_earlier_predictions(classifier, tmp_path):
    with pytest.raises(medloom.UserError, match="3 files cannot be used"):
        medloom.predict(classifier, INPUTS / "truncated-pictures", tmp_path)
    assert len(rows_of(tmp_path / "predictions.csv")) == 1
    medloom.predict(classifier, INPUTS / "class-folders", tmp_path)
    assert len({row["image"] for row in rows_of(tmp_path / "predictions.csv")}) == 1 + 3
    (mine := tmp_path / "mine").mkdir()
    shutil.copy(tmp_path / "predictions.csv", mine)
    with pytest.raises(medloom.UserError, match="not an earlier prediction"):
        medloom.predict(classifier, INPUTS / "class-folders", mine)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace("mole", "cyst").replace("scar", "cyst"), "only one class"),
        (lambda text: text.replace("images/", "gone/"), "case0.png (row 2 of table.csv) does not"),
        (lambda text: text.replace(",dx,", ",remark,"), "no scan has a label"),
    ],
)
def test_unusable_training_data_exits_2(tmp_path, capsys, change, cause):
    table = write_pictures(tmp_path, 6, 2)
    table.write_text(change(table.read_text()))
    outcome = run(capsys, "train", "classify-small", "--data", table, "--out", tmp_path / "run")
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "run").exists()


def test_a_linear_probe_learns_and_leaves_the_encoder_unchanged(image_encoder, pictures, tmp_path):
    out = train(pictures, tmp_path, image_encoder, steps=30, freeze="encoder")
    before = weights_of(image_encoder)
    torch.testing.assert_close(
        {key: weights_of(out)[key] for key in before}, before, rtol=0, atol=0
    )
    assert metrics_of(out)[-1]["val_auroc"] > 0.95


def test_resuming_with_a_changed_label_is_refused(tmp_path):
    table = write_pictures(tmp_path, 6, 0)
    train(table, tmp_path / "run", steps=1)
    table.write_text(table.read_text().replace("case0.png,cyst", "case0.png,mole"))
    with pytest.raises(medloom.UserError, match="other training data"):
        train(table, tmp_path / "run", steps=1)


def test_a_greyscale_encoder_is_adapted_to_colour(pictures, tmp_path):
    grey = write_pictures(tmp_path / "grey", 4, 0, lambda index, _: picture(index)[..., 0])
    first = train(grey, tmp_path / "first", steps=1)
    for _ in range(2):  # the second call finds the same settings
        second = train(pictures, tmp_path / "second", first, **NO_UPDATE, freeze="encoder")
    before, after = (medloom.load(folder, precision="fp32") for folder in (first, second))
    image = picture(0)[..., 0]
    np.testing.assert_allclose(after.embed(image), before.embed(image), atol=1e-4)


def test_greyscale_images_get_only_small_rotations_with_a_colour_encoder(image_encoder, tmp_path):
    grey = write_pictures(tmp_path, 4, 0, lambda index, _: picture(index)[..., 0])
    config = yaml.safe_load(
        (train(grey, tmp_path / "run", image_encoder, steps=1) / "config.yaml").read_text()
    )
    assert (config["images"]["channels"], config["views"]["rotation_degrees"]) == (3, 10)


def test_init_from_timm_uses_its_weights_and_normalisation(pictures, tmp_path):
    name = "resnet18.a1_in1k"
    try:
        reference = timm.create_model(name, pretrained=True, num_classes=0).eval()
    except (OSError, RuntimeError):
        pytest.skip("the Hugging Face Hub cannot be reached")
    settings = NO_UPDATE | {"images.size": 32, "freeze": "encoder"}
    out = medloom.train(
        "classify-small", pictures, tmp_path / "run", init=f"timm:{name}", set=settings
    ).run

    for model, size in [(out, 32), (f"timm:{name}", 224)]:
        pixels = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
        x = (torch.from_numpy(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
            [0.229, 0.224, 0.225]
        )
        actual = medloom.load(model, precision="fp32").embed(pixels)
        np.testing.assert_allclose(actual, reference(x.movedim(2, 0)[None])[0].detach(), atol=1e-4)
    assert model_bytes(
        medloom.train(out / "config.yaml", out=tmp_path / "again").run
    ) == model_bytes(out)


def test_volumes_are_classified_with_a_hyspark_encoder(encoder, tmp_path):
    for n in range(16):
        image, mask, affine = phantom(n)
        name = "one box" if n % 2 else "two boxes"
        save(
            tmp_path / "data" / ("train" if n < 12 else "val") / name / f"{n}.nii",
            np.where((mask == 1) & bool(n % 2), 300, image),
            affine,
        )
    out = medloom.train(
        "classify-small",
        tmp_path / "data",
        tmp_path / "run",
        init=encoder,
        steps=30,
        set={"validate_every": 30},
    ).run

    config = yaml.safe_load((out / "config.yaml").read_text())
    assert (config["batch_size"], config["encoder"]["widths"]) == (4, [4, 8, 12])
    result = medloom.evaluate(out, tmp_path / "data", out=tmp_path / "scores")
    assert (result.cases, result.metrics["auroc"]) == (4, 1)
    assert len(medloom.predict(out, tmp_path / "data" / "val", tmp_path / "labels").labels) == 4


def test_evaluate_reads_the_training_table_with_the_run_s_settings(pictures, tmp_path, capsys):
    shutil.copytree(pictures.parent / "images", tmp_path / "images")
    table = tmp_path / "table.csv"
    table.write_text(pictures.read_text().replace("image,dx", "Fichier,Diagnostic", 1))
    overrides = {"data.columns": {"image": "Fichier", "label": "Diagnostic"}, "images.white": 65535}
    trained = medloom.train(
        "classify-small", table, tmp_path / "run", steps=1, set=TINY["classify-small"] | overrides
    )
    assert [medloom.evaluate(folder, table).cases for folder in (trained.run, trained.model)] == [
        12,
        12,
    ]
    with pytest.raises(medloom.UserError, match=r"data\.columns\.image=Fichier"):
        medloom.evaluate(trained.run, shutil.copy(table, tmp_path / "other.csv"))

    image = np.arange(256).reshape(16, 16)
    medloom.load(trained.run).predict(image)
    assert "nearly black" in capsys.readouterr().err
    with pytest.raises(medloom.UserError, match=r"medloom\.load"):
        medloom.predict(trained.run, [image], tmp_path / "labels")
