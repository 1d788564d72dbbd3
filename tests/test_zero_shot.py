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
def reader(reports, tmp_path_factory):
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
def model(reader):
    return medloom.load(reader, **ON_CPU)


def logit(model, image, *texts):
    mean = model.embed(text=texts).mean(0)
    return model.network.scale.item() * model.embed(image) @ mean / np.linalg.norm(mean)


def filled(name):
    return f"a chest X-ray image of {name}.", f"Findings suggesting {name}."


def test_it_learns_and_every_command_gives_the_same_scores(reports, reader, tmp_path, capsys):
    outcome = run(capsys, "evaluate", reader, "--data", reports, "--json", "--out", tmp_path / "e")
    result, rows = json.loads(outcome.out), read_rows(reports)[24:]
    images = [row["image"] for row in rows]
    asked = [word for name in COLOURS for word in ("--prompt", name)]
    moved = shutil.copytree(reader / "model", tmp_path / "moved")
    run(capsys, "predict", moved, *images, *asked, "--multi-label", "--out", tmp_path / "p")
    predicted = read_rows(tmp_path / "p" / "predictions.csv")

    truth, found = ([[float(row[n]) for n in COLOURS] for row in own] for own in (rows, predicted))
    assert result["metrics"]["auroc"] == pytest.approx(roc_auc_score(truth, found))
    assert result["metrics"]["auroc"] > 0.9
    for name in ("auroc", "recall_at_1"):
        assert metrics_of(reader)[-1][f"val_{name}"] == pytest.approx(result["metrics"][name])
    assert result["intervals"].keys() == result["metrics"].keys()
    for page in (reader / "report.html", tmp_path / "e" / "report.html"):
        assert all(words in page.read_text() for words in ("ROC", "prompts matched", "Retrieval"))


def test_rivals_share_a_softmax(model):
    image = picture(99)
    found = model.predict(image, prompt=["cyst", "Scar=a small scar", "scar=blue", "left_lung"])
    texts = filled("cyst"), ("a small scar", "blue"), filled("left lung")
    assert list(found) == ["cyst", "Scar", "left_lung"]
    expected = softmax([logit(model, image, *own) for own in texts])
    assert [*found.values()] == pytest.approx(expected, abs=1e-5)


def test_a_finding_stands_against_no_finding_whatever_the_other_prompts(model):
    image = picture(99)
    cyst, none, some = (
        logit(model, image, *filled(name)) for name in ("cyst", "No Finding", "abnormal findings")
    )
    several = model.predict(image, prompt=["mole", "cyst", "Normal"], multi_label=True)
    assert several["cyst"] == pytest.approx(expit(cyst - none), abs=1e-5)
    assert several["Normal"] == pytest.approx(expit(none - some), abs=1e-5)
    assert model.predict(image, prompt="cyst")["cyst"] == pytest.approx(several["cyst"])
    assert model.predict(image) == model.predict(image, prompt=[*COLOURS], multi_label=True)


def test_prompts_choose_and_reword_what_is_scored(reports, reader, tmp_path):
    def scored(data, *prompts):
        return medloom.evaluate(reader, data, prompt=prompts, **ON_CPU).labels

    usual = scored(reports)
    assert scored(reports, "Mole") == {"mole": usual["mole"]}
    assert scored(reports, f"mole={filled('cyst')[1]}")["mole"]["auroc"] < usual["mole"]["auroc"]
    with pytest.raises(medloom.UserError, match="Did you mean mole"):
        scored(reports, "moles")

    rows = [{"image": row["image"], "label": row["cyst"]} for row in read_rows(reports)[24:]]
    binary = write_rows(tmp_path / "binary.csv", rows)
    with pytest.raises(medloom.UserError, match="the labels 0, 1"):
        scored(binary)
    words = [
        f"{n}={text}" for n, name in enumerate(["No Finding", "cyst"]) for text in filled(name)
    ]
    assert scored(binary, *words)["1"]["auroc"] == pytest.approx(usual["cyst"]["auroc"])


def test_texts_are_embedded_and_stay_text(reader, model, reports, tmp_path, capsys):
    texts = ["=1+1", "a [PAD] cyst", "a [ pad ] cyst"]
    asked = [word for text in texts for word in ("--text", text)]
    assert run(capsys, "embed", reader, *asked, "--out", tmp_path / "t.npz").status == 0
    with np.load(tmp_path / "t.npz") as arrays:
        assert arrays["paths"].tolist() == texts
        np.testing.assert_allclose(*arrays["embeddings"][1:], atol=1e-6)
    image = read_rows(reports)[0]["image"]
    medloom.predict(reader, image, tmp_path, prompt=["=1+1", "{x}"])
    assert list(read_rows(tmp_path / "predictions.csv")[0]) == ["image", "label", "'=1+1", "{x}"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["predict", "IMAGE", "--prompt", " "], "is empty"),
        (["predict", "IMAGE", "--prompt", "cyst="], "is empty"),
        (["embed", "--text", ""], "is empty"),
        (["embed"], "either"),
        (["embed", "IMAGE", "--text", "cyst"], "either"),
    ],
)
def test_a_mistake_is_told(reader, reports, tmp_path, capsys, words, said):
    verb, *rest = (read_rows(reports)[0]["image"] if word == "IMAGE" else word for word in words)
    outcome = run(capsys, verb, reader, *rest, "--out", tmp_path / "out.npz")
    assert outcome.status == 2
    assert said in outcome.err


@pytest.mark.parametrize("prompt", [{"big": "a large heart"}, [0, 1]])
def test_prompts_of_another_type_are_refused(model, prompt):
    with pytest.raises(medloom.UserError, match="list of texts"):
        model.predict(picture(0), prompt=prompt)


def test_a_map_is_what_each_patch_s_token_adds_to_the_match(reader):
    network = medloom.load(reader, device="cpu", precision="fp64").network
    generator = torch.Generator().manual_seed(0)
    image, direction = (torch.randn(own, generator=generator).double() for own in [(3, 32, 32), 64])

    def match(row, column, step):
        def towards_the_mean(_, given):
            tokens = given[0].clone()
            tokens[0, 1 + 4 * row + column].lerp_(tokens[0, 1:].mean(0), step)
            return tokens

        with torch.no_grad(), network.encoder.blocks[1].register_forward_pre_hook(towards_the_mean):
            return (network(image[None]) @ direction).item()

    lost = [[(match(y, x, 0) - match(y, x, 1e-7)) / 1e-7 for x in range(4)] for y in range(4)]
    np.testing.assert_allclose(network.match_map(image, direction), lost, rtol=1e-3, atol=1e-6)


@given(st.lists(st.sampled_from("aAbcde"), min_size=1, max_size=12), st.integers(0, 99))
def test_retrieval_matches_a_plain_search(texts, seed):
    rng = np.random.default_rng(seed)
    images, vectors = rng.normal(size=(len(texts), 3)), {own: rng.normal(size=3) for own in "abcde"}
    found = report_ranks(images, texts, lambda own: np.array([vectors[t.lower()] for t in own]))

    texts = [text.lower() for text in texts]
    for case, text in enumerate(texts):
        reports = sorted(set(texts), key=lambda own: -vectors[own] @ images[case])
        owners = [texts[own] for own in np.argsort(-images @ vectors[text])]
        second = owners.index(text) + 1 if texts.index(text) == case else np.nan
        np.testing.assert_array_equal(found[case], [reports.index(text) + 1, second])


def test_a_model_that_gives_all_the_same_embedding_retrieves_nothing():
    found = report_ranks(np.ones((12, 2)), [*"abcdefghijkl"], lambda own: np.ones((len(own), 2)))
    assert (found > 10).all()
