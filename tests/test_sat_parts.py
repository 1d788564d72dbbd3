"""SAT's sampling, augmentation, loss and stitching, each against a plain answer."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from medloom.data.terms import Statement
from medloom.data.text import Tokenizer
from medloom.engine.batches import cases_of_update, collate_samples
from medloom.engine.method import Update
from medloom.engine.settings import BatchSize
from medloom.io.spill import ProbabilityAccumulator
from medloom.io.volume import Grid
from medloom.methods.sat import network as sat_network
from medloom.methods.sat.augmentation import (
    augment_intensities,
    draw_augmentation,
    sharpened,
    zoomed,
)
from medloom.methods.sat.knowledge.method import statement_weights
from medloom.methods.sat.settings import SamplingSettings, SatAugmentSettings
from medloom.methods.sat.text_encoder import marked_tokenizer
from medloom.methods.sat.vocabulary import draw_prompts
from medloom.networks.encoders import plain_unet as unet
from medloom.networks.settings import PlainUNetSettings
from medloom.tasks.prompted_segmentation.probabilities import (
    LabelMap,
    paste_regions,
    resample_regions,
)
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request

from support.phantoms import TINY, write_data_set
from support.terms import WORDS, write_base


def training_of(recipe, sources, **settings):
    asked = TINY[recipe] | {"data.sources": [*map(str, sources)]} | settings
    config, base = configure(Request.read(recipe, asked))
    return build_training(
        *fit_preprocessor(config, select_training_cases(config, base), base), base
    )


@pytest.fixture(scope="module")
def two_sets(tmp_path_factory, term_base):
    """Nine scans with the left box, and one with the right and a label that no mask holds."""
    folder = tmp_path_factory.mktemp("sets")
    write_data_set(folder / "few", 1, 0, labels={"right box": 1}, first_seed=20)
    description = folder / "few/dataset.json"
    description.write_text(description.read_text().replace('box": 1', 'box": 1, "left_box": 2'))
    return write_data_set(folder / "many", 9, 0, labels={"left box": 1}), folder / "few"


def test_a_data_set_is_drawn_by_the_root_of_its_size_and_asks_only_what_it_labels(two_sets, capsys):
    training = training_of("sat-nano", two_sets, **{"sampling.data_sets.few": 2})
    assert "no training mask of few holds left box" in capsys.readouterr().err
    drawn = cases_of_update(Update(training, BatchSize(4000)), 0, 0)
    assert drawn.count(9) / 4000 == pytest.approx(2 / (2 + 3), abs=0.025)

    for seed, (case, term) in enumerate([(0, "left box"), (9, "right box")] * 10):
        sample = training.sample(case, np.random.default_rng(seed))
        assert [training.vocabulary.texts[n] for n in sample["texts"] if n >= 0] == [term]
        assert sample["targets"][0].any()  # the published code's foreground crops never happen


def test_a_mask_is_drawn_by_the_root_of_its_term_s_scans(two_sets, terms):
    atlas = training_of("sat-knowledge", [terms, *two_sets]).atlas
    assert np.diff(atlas.summed_weights, prepend=0) == pytest.approx([3 / 9] * 9 + [1])


def test_statements_are_drawn_by_their_file_s_ratios():
    rows = [
        Statement(kind, "a", "b", file="x.json") for kind in ("definition", "synonym", "relation")
    ]
    rows = rows * 10 + [Statement("relation", "a", "b", file="other.csv")]
    assert statement_weights(rows, {"x": (0.5, 0.2)}).tolist() == [0.5, 0.5, 0.2] * 10 + [1]


@given(st.integers(1, 60), st.integers(0, 60), st.integers(0, 99))
def test_prompts_follow_the_published_rule(labels, inside, seed):
    inside = min(inside, labels)
    drawn = draw_prompts(
        dict.fromkeys(range(labels)), range(inside), SamplingSettings(), np.random.default_rng(seed)
    )
    counts = Counter(term < inside for term in set(drawn))
    absent = min(max(32 - inside, 0), inside // 2 if inside else 32, labels - inside)
    assert (counts[True], counts[False], len(drawn)) == (min(inside, 32), absent, counts.total())


@pytest.mark.parametrize("factor", [0.7, 0.93, 1.26])
def test_zoom_and_sharpening_are_monai_s(factor):
    from monai.transforms import GaussianSharpen, Zoom

    image = torch.from_numpy(np.random.default_rng(0).random((15, 12, 9), np.float32))
    for mode in ("area", "nearest"):
        assert np.allclose(
            zoomed(image, factor, mode), Zoom(factor, mode=mode)(image[None])[0], atol=1e-6
        )
    wide, narrow = np.array([1, 0.7, 0.8]), np.array([0.5, 0.6, 0.8]) * min(factor, 1)
    expected = GaussianSharpen(wide.tolist(), narrow.tolist(), 20)(image[None])[0]
    assert np.allclose(sharpened(image, wide, narrow, 20), expected, atol=2e-3)


@given(st.integers(0, 999))
def test_a_batch_is_varied_as_monai_varies_each_crop(seed):
    from monai.transforms import AdjustContrast, GaussianSharpen, Zoom

    rng, size = np.random.default_rng(seed), (15, 12, 9)
    settings = SatAugmentSettings(zoom=0.5, noise=0.5, sharpen=0.3, scale=0.5, gamma=(0.5, 0.5))
    samples = [
        draw_augmentation(size, settings, rng) | {"image": torch.from_numpy(image)}
        for image in rng.random((2, 1, *size), np.float32)
    ]
    for own, found in zip(
        samples, augment_intensities(collate_samples(samples, ["grain"])), strict=True
    ):
        image = Zoom(own["zoom"].item(), mode="area")(own["image"])
        if own["grain"].numel():
            image = image + own["grain"]
        if own["sharpening"]:
            image = GaussianSharpen(*own["sigmas"].tolist(), own["sharpening"].item())(image)
        image = image * own["scale"].item()
        for exponent in own["exponents"].tolist():
            image = AdjustContrast(exponent)(image)
        assert np.allclose(found, image, atol=0.01)


def test_the_loss_in_parts_is_the_loss_and_ignored_voxels_do_not_count(monkeypatch):
    torch.manual_seed(0)
    vectors, features = (
        torch.randn(5, 3, requires_grad=True),
        torch.randn(3, 4, 3, 2, requires_grad=True),
    )
    targets, counted = torch.rand(5, 4, 3, 2) < 0.4, torch.ones(4, 3, 2, dtype=bool)
    targets[:, 3] = counted[3] = False
    expected = sat_network.mask_losses(vectors, features[:, :3], targets[:, :3])
    monkeypatch.setattr(sat_network, "LOGITS_PER_CHUNK", 50)
    found = sat_network.mask_losses(vectors, features, targets, counted)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(own.sum(), (vectors, features)) for own in (found, expected))
    )


def test_the_u_net_gives_the_same_when_it_spares_memory(monkeypatch):
    settings = PlainUNetSettings(widths=(4, 6, 8))
    encoder, decoder = unet.PlainNet(settings).double(), unet.PlainDecoder(settings).double()
    volumes = torch.randn(2, 1, 20, 8, 12, dtype=torch.float64) + 3
    expected = decoder(encoder(volumes))
    monkeypatch.setattr(unet, "MIN_VALUES_TO_SAVE_MEMORY", 0)
    monkeypatch.setattr(unet, "SLAB_THICKNESS", 6)
    with torch.no_grad():
        torch.testing.assert_close(decoder(encoder(volumes)), expected)


@given(st.integers(0, 999), st.tuples(*[st.sampled_from([0.3, 0.5, 1, 1.7])] * 3))
def test_passing_over_what_is_low_changes_no_mask(seed, zoom):
    rng = np.random.default_rng(seed)
    found = rng.random((rng.integers(1, 11), 5, 4), np.float32) ** 6
    affine = np.diag([*zoom, 1.0])
    affine[:3, 3] = rng.integers(-2, 2, 3)
    target, source = Grid((25, 14, 11), affine), Grid(found.shape, np.eye(4))
    places = np.indices(target.shape).T * zoom + affine[:3, 3]
    covered = ((places >= -0.501) & (places <= np.array(found.shape) - 0.499)).all(-1).T
    expected = map_coordinates(found, places.T, order=1, mode="nearest") * covered

    assert np.allclose(
        paste_regions(resample_regions(found, source, target, 0), target.shape), expected, atol=1e-5
    )
    assert np.array_equal(
        paste_regions(resample_regions(found, source, target), target.shape) > 0.5, expected > 0.5
    )


def test_the_more_probable_mask_wins():
    label_map = LabelMap((4,))
    for number, values in {3: [0.6, 0.9, 0.5, 0], 1: [0.7, 0.6, 0.2, 0.51]}.items():
        label_map.add(number, ((), np.array(values, np.float32)))
    assert label_map.classes.tolist() == [1, 3, 0, 1]


def test_sums_on_the_disk_are_those_in_memory(tmp_path, monkeypatch):
    held = ProbabilityAccumulator(4, (6, 5, 4), tmp_path)
    monkeypatch.setattr(ProbabilityAccumulator, "MAX_BYTES", 0)
    spilled, rng = ProbabilityAccumulator(4, (6, 5, 4), tmp_path), np.random.default_rng(0)
    for number, start in [(2, 3), (0, 0), (2, 1), (0, 2)]:
        values = rng.random((3, 2, 4), np.float32)
        for sums in (held, spilled):
            sums.add(number, np.s_[start : start + 3, 1:3, 0:4], values)
    assert np.array_equal([*map(spilled.read, range(4))], [*map(held.read, range(4))])
    assert [held.read(n).any() for n in range(4)] == [True, False, True, False]


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_texts_in_groups_give_what_transformers_gives_for_each(phantoms, tmp_path, kind):
    model = write_base(tmp_path, kind)
    training = training_of("sat-nano", [phantoms], base=str(tmp_path))
    texts = [" ".join(WORDS[:count]) for count in (9, 1, 4, 10, 2)]
    found = training.as_model(training.build_network().eval()).pooled(texts)
    for text, own in zip(texts, found, strict=True):
        ids = torch.tensor([[2, *(5 + WORDS.index(word) for word in text.split()), 3]])
        torch.testing.assert_close(own, model(ids).last_hidden_state[0].mean(0), atol=1e-5, rtol=0)


def test_a_long_text_is_cut_anywhere_and_keeps_its_markers(term_base):
    tokenizer, rng = Tokenizer(marked_tokenizer(str(term_base)), 5, 0), np.random.default_rng(0)
    drawn = Counter(
        tuple(tokenizer.encode_random_span(" ".join(WORDS[:7]), rng)) for _ in range(300)
    )
    assert set(drawn) == {(2, n, n + 1, n + 2, 3) for n in range(5, 10)}
    assert drawn[2, 5, 6, 7, 3] / 300 == pytest.approx(0.6, abs=0.08)
