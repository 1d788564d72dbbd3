"""Regression: its metrics against scikit-learn, and a model through every interface."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

import medloom
from medloom.data.labels import are_measurements, as_number
from medloom.tasks.intervals import Estimates, Patients

from support import pictures
from support.reports import read_rows, write_rows

TINY = pictures.TINY["classify-small"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The redder the disc, the higher the value. They run from -3 to 14, with -1 among them."""
    folder, rows = tmp_path_factory.mktemp("values"), []
    for n in range(54):
        value = n * 7 % 18 - 3
        pictures.save_picture(folder / f"{n}.png", pictures.picture(n, (60 + 12 * value, 60, 60)))
        rows.append({"image": f"{n}.png", "score": value, "split": "train" if n < 36 else "val"})
    return write_rows(
        folder / "table.csv", [*rows, {"image": "0.png", "score": "", "split": "train"}]
    )


COLUMN = {"data.columns.label": "score"}


@pytest.mark.usefixtures("rendered")
def test_a_model_learns_a_value_and_every_interface_gives_it(table, tmp_path):
    settings = TINY | COLUMN | {"validate_every": 80, "views.jitter": 0}
    run = medloom.train("regress-small", table, tmp_path / "run", steps=80, set=settings).run
    predicted = medloom.predict(run, table, tmp_path / "values", precision="fp32")
    result = medloom.evaluate(
        run, table, out=tmp_path / "scores", precision="fp32", against=predicted.folder
    )

    assert result.cases == 18 and result.metrics["r2"] > 0.7
    assert result.against["mae"]["difference"] == pytest.approx(0, abs=1e-5)
    row = read_rows(predicted.folder / "predictions.csv")[40]
    assert [*row] == ["image", "value"] and predicted.values[row["image"]] == float(row["value"])
    loaded = medloom.load(run, precision="fp32")
    assert loaded.predict(row["image"]) == pytest.approx(float(row["value"]), abs=1e-4)
    assert (tmp_path / "scores/evaluation-bland-altman-plot-value.svg").is_file()

    rows = [row | {"image": table.parent / row["image"], "label": 1} for row in read_rows(table)]
    other = medloom.evaluate(
        run / "model", write_rows(tmp_path / "other.csv", rows), precision="fp32"
    )
    assert other.metrics == pytest.approx(result.metrics)

    compared = medloom.compare(run, table, tmp_path / "compared", fractions=1, seeds=1, set=COLUMN)
    assert compared.metric == "r2" and compared.rows[1]["score"] > 0.7


def test_a_broken_image_does_not_hide_that_the_other_values_were_written(table, tmp_path):
    run = medloom.train("regress-small", table, tmp_path / "run", steps=1, set=TINY | COLUMN).run
    (broken := tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(medloom.UserError, match=r"The rest is done.*Wrote the values of 1 scan"):
        medloom.predict(run, [table.parent / "0.png", broken], tmp_path / "values")


def test_the_metrics_are_scikit_learns(table, tmp_path):
    rows = read_rows(table)[36:54]
    true = np.array([float(row["score"]) for row in rows])
    predicted = true + np.random.default_rng(0).normal(0.5, 3, len(true))
    lines = [{"image": row["image"], "value": n} for row, n in zip(rows, predicted, strict=True)]
    write_rows(tmp_path / "predictions.csv", lines)

    result = medloom.evaluate(predictions=tmp_path, data=table, set=COLUMN, by="score:5")

    grades = predicted.round().clip(-3, 14)
    assert result.metrics == pytest.approx(
        {
            "mae": sklearn_metrics.mean_absolute_error(true, predicted),
            "rmse": sklearn_metrics.root_mean_squared_error(true, predicted),
            "r2": sklearn_metrics.r2_score(true, predicted),
            "kappa": sklearn_metrics.cohen_kappa_score(true, grades, weights="quadratic"),
        }
    )
    errors = predicted - true
    upper = errors.mean() + 1.96 * errors.std(ddof=1)
    assert result.labels["value"]["upper_limit"] == pytest.approx(upper)
    low = result.groups["score"]["under 5"]["metrics"]
    assert low["mae"] == pytest.approx(abs(errors[true < 5]).mean())


def test_integer_classes_get_kappa(table, tmp_path):
    rng, rows = np.random.default_rng(0), read_rows(table)[:54]
    true, scores = rng.integers(0, 4, 54), rng.dirichlet(np.ones(4), 54)
    paths = [table.parent / row["image"] for row in rows]
    data = [{"image": path, "label": n} for path, n in zip(paths, true, strict=True)]
    lines = [{"image": path} | dict(enumerate(p)) for path, p in zip(paths, scores, strict=True)]
    (tmp_path / "tool").mkdir()
    write_rows(tmp_path / "tool/predictions.csv", lines)
    result = medloom.evaluate(
        predictions=tmp_path / "tool", data=write_rows(tmp_path / "a.csv", data)
    )
    expected = sklearn_metrics.cohen_kappa_score(true, scores.argmax(1), weights="quadratic")
    assert result.metrics["kappa"] == pytest.approx(expected) and "kappa" in str(result)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.floats(0, 9)), min_size=8, unique_by=lambda c: c[1])
)
def test_the_jackknife_of_a_function_of_means_is_that_of_a_mean_for_the_identity(cases):
    patients, values = Patients([key for key, _ in cases]), np.array([n for _, n in cases])
    ours = Estimates.of_function(lambda mean: mean, [values], patients, (0, 9))
    expected = Estimates.of_mean(values[:, None], patients, (0, 9))
    np.testing.assert_allclose(ours.deviations, expected.deviations, atol=1e-9)
    np.testing.assert_allclose(ours.degrees_of_freedom, expected.degrees_of_freedom)


def test_numbers_are_read_as_tables_hold_them():
    texts = {
        "1,5": 1.5,
        "-.5": -0.5,
        "−2": -2,
        "045Y": 45,
        "1e-3": 0.001,
        ">89": None,
        "1,200": None,
        "0,125": 0.125,
        "inf": None,
    }
    assert {text: as_number(text) for text in texts} == texts
    assert are_measurements([str(5 * n) for n in range(18)])
    assert not are_measurements([str(n) for n in range(100)]) and not are_measurements(["2", "4"])


def test_many_numeric_classes_are_pointed_to_regress(table, tmp_path, capsys):
    medloom.train("classify-small", table, tmp_path, steps=1, set=TINY | COLUMN)
    assert "18 classes are all numbers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (("1", "old", "3"), "has the value 'old'"),
        (("2", "2", "2"), "nothing to learn"),
        ("abc", "no scan has a value"),
    ],
)
def test_values_that_cannot_be_learnt_are_refused(cells, cause, table, tmp_path):
    rows = [{"image": table.parent / f"{n}.png", "value": cell} for n, cell in enumerate(cells)]
    with pytest.raises(medloom.UserError, match=cause):
        medloom.train(
            "regress-small", write_rows(tmp_path / "a.csv", rows), tmp_path / "run", set=TINY
        )
