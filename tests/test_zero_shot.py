"""Using an image-text model: prompts, retrieval, embeddings and maps."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

import medloom
from medloom.tasks.retrieval import report_ranks

from support.commands import metrics_of, run
from support.phantoms import TINY
from support.pictures import COLOURS, picture
from support.reports import read_rows, write_rows

ON_CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def trained_run(reports, tmp_path_factory):
    settings = TINY["ace-lora-small"] | {
        "optimizer.lr": 2e-3,
        "validate_every": 120,
        "sentence_share": 1,
        "base.projection.offset": 0,
        "lora.alpha": 1,
        "optimizer.groups.encoder.lr_scale": 6,
        "views": {
            "area": [1, 1],
            "aspect": 4 / 3,
            "rotation_degrees": 0,
            "jitter": 0,
            "brightness": 0,
            "contrast": 0,
        },
    }
    out = tmp_path_factory.mktemp("reader")
    return medloom.train("ace-lora-small", reports, out, steps=120, set=settings).run


@pytest.fixture(scope="module")
def model(trained_run):
    return medloom.load(trained_run, **ON_CPU)


def logit(model, image, *texts):
    mean = model.embed(text=texts).mean(0)
    return model.network.scale.item() * model.embed(image) @ mean / np.linalg.norm(mean)


def templated(name):
    return f"a chest X-ray image of {name}.", f"Findings suggesting {name}."


def test_the_model_learns_and_every_command_gives_the_same_scores(
    reports, trained_run, tmp_path, capsys
):
    outcome = run(
        capsys, "evaluate", trained_run, "--data", reports, "--json", "--out", tmp_path / "e"
    )
    result, rows = json.loads(outcome.out), read_rows(reports)[24:]
    images = [row["image"] for row in rows]
    options = [argument for name in COLOURS for argument in ("--prompt", name)]
    moved = shutil.copytree(trained_run / "model", tmp_path / "moved")
    run(capsys, "predict", moved, *images, *options, "--multi-label", "--out", tmp_path / "p")
    predicted = read_rows(tmp_path / "p" / "predictions.csv")

    truth, scores = (
        [[float(row[n]) for n in COLOURS] for row in table] for table in (rows, predicted)
    )
    assert result["metrics"]["auroc"] == pytest.approx(roc_auc_score(truth, scores))
    assert result["metrics"]["auroc"] > 0.9
    for name in ("auroc", "recall_at_1"):
        assert metrics_of(trained_run)[-1][f"val_{name}"] == pytest.approx(result["metrics"][name])
    assert result["intervals"].keys() == result["metrics"].keys()
    for page in (trained_run / "report.html", tmp_path / "e" / "report.html"):
        assert all(text in page.read_text() for text in ("ROC", "prompts matched", "Retrieval"))


def test_multi_class_prompts_share_a_softmax(model):
    image = picture(99)
    actual = model.predict(image, prompt=["cyst", "Scar=a small scar", "scar=blue", "left_lung"])
    texts = templated("cyst"), ("a small scar", "blue"), templated("left lung")
    assert list(actual) == ["cyst", "Scar", "left_lung"]
    expected = softmax([logit(model, image, *class_texts) for class_texts in texts])
    assert [*actual.values()] == pytest.approx(expected, abs=1e-5)


def test_each_multi_label_prompt_is_scored_independently_against_no_finding(model):
    image = picture(99)
    cyst, normal, abnormal = (
        logit(model, image, *templated(name))
        for name in ("cyst", "No Finding", "abnormal findings")
    )
    scores = model.predict(image, prompt=["mole", "cyst", "Normal"], multi_label=True)
    assert scores["cyst"] == pytest.approx(expit(cyst - normal), abs=1e-5)
    assert scores["Normal"] == pytest.approx(expit(normal - abnormal), abs=1e-5)
    assert model.predict(image, prompt="cyst")["cyst"] == pytest.approx(scores["cyst"])
    assert model.predict(image) == model.predict(image, prompt=[*COLOURS], multi_label=True)


def test_prompts_choose_and_reword_what_is_scored(reports, trained_run, tmp_path):
    def scored(data, *prompts):
        return medloom.evaluate(trained_run, data, prompt=prompts, **ON_CPU).labels

    default = scored(reports)
    assert scored(reports, "Mole") == {"mole": default["mole"]}
    assert (
        scored(reports, f"mole={templated('cyst')[1]}")["mole"]["auroc"] < default["mole"]["auroc"]
    )
    with pytest.raises(medloom.UserError, match="Did you mean mole"):
        scored(reports, "moles")

    rows = [{"image": row["image"], "label": row["cyst"]} for row in read_rows(reports)[24:]]
    binary = write_rows(tmp_path / "binary.csv", rows)
    with pytest.raises(medloom.UserError, match="the labels 0, 1"):
        scored(binary)
    class_prompts = [
        f"{n}={text}" for n, name in enumerate(["No Finding", "cyst"]) for text in templated(name)
    ]
    assert scored(binary, *class_prompts)["1"]["auroc"] == pytest.approx(default["cyst"]["auroc"])


def test_texts_are_embedded_literally_and_escaped_in_tables(
    trained_run, model, reports, tmp_path, capsys
):
    texts = ["=1+1", "a [PAD] cyst", "a [ pad ] cyst"]
    options = [argument for text in texts for argument in ("--text", text)]
    assert run(capsys, "embed", trained_run, *options, "--out", tmp_path / "t.npz").status == 0
    with np.load(tmp_path / "t.npz") as arrays:
        assert arrays["paths"].tolist() == texts
        np.testing.assert_allclose(*arrays["embeddings"][1:], atol=1e-6)
    image = read_rows(reports)[0]["image"]
    medloom.predict(trained_run, image, tmp_path, prompt=["=1+1", "{x}"])
    assert list(read_rows(tmp_path / "predictions.csv")[0]) == ["image", "label", "'=1+1", "{x}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "IMAGE", "--prompt", " "], "is empty"),
        (["predict", "IMAGE", "--prompt", "cyst="], "is empty"),
        (["embed", "--text", ""], "is empty"),
        (["embed"], "either"),
        (["embed", "IMAGE", "--text", "cyst"], "either"),
    ],
)
def test_user_errors_exit_with_status_2_and_their_cause(
    trained_run, reports, tmp_path, capsys, arguments, message
):
    verb, *rest = (
        read_rows(reports)[0]["image"] if argument == "IMAGE" else argument
        for argument in arguments
    )
    outcome = run(capsys, verb, trained_run, *rest, "--out", tmp_path / "out.npz")
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize("prompt", [{"big": "a large heart"}, [0, 1]])
def test_prompts_of_another_type_are_refused(model, prompt):
    with pytest.raises(medloom.UserError, match="list of texts"):
        model.predict(picture(0), prompt=prompt)


def test_the_match_map_is_the_contribution_of_each_patch_token(trained_run):
    network = medloom.load(trained_run, device="cpu", precision="fp64").network
    generator = torch.Generator().manual_seed(0)
    image, direction = (
        torch.randn(shape, generator=generator).double() for shape in [(3, 32, 32), 64]
    )

    def match(row, column, step):
        def towards_the_mean(_, inputs):
            tokens = inputs[0].clone()
            tokens[0, 1 + 4 * row + column].lerp_(tokens[0, 1:].mean(0), step)
            return tokens

        with torch.no_grad(), network.encoder.blocks[1].register_forward_pre_hook(towards_the_mean):
            return (network(image[None]) @ direction).item()

    expected = [[(match(y, x, 0) - match(y, x, 1e-7)) / 1e-7 for x in range(4)] for y in range(4)]
    np.testing.assert_allclose(network.match_map(image, direction), expected, rtol=1e-3, atol=1e-6)


@given(st.lists(st.sampled_from("aAbcde"), min_size=1, max_size=12), st.integers(0, 99))
def test_retrieval_matches_a_brute_force_search(texts, seed):
    rng = np.random.default_rng(seed)
    images, vectors = (
        rng.normal(size=(len(texts), 3)),
        {letter: rng.normal(size=3) for letter in "abcde"},
    )
    ranks = report_ranks(images, texts, lambda batch: np.array([vectors[t.lower()] for t in batch]))

    texts = [text.lower() for text in texts]
    for case, text in enumerate(texts):
        reports = sorted(set(texts), key=lambda report: -vectors[report] @ images[case])
        ranked_texts = [texts[index] for index in np.argsort(-images @ vectors[text])]
        image_rank = ranked_texts.index(text) + 1 if texts.index(text) == case else np.nan
        np.testing.assert_array_equal(ranks[case], [reports.index(text) + 1, image_rank])


def test_identical_embeddings_retrieve_nothing():
    ranks = report_ranks(
        np.ones((12, 2)), [*"abcdefghijkl"], lambda texts: np.ones((len(texts), 2))
    )
    assert (ranks > 10).all()
