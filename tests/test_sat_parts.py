"""SAT's sampling, augmentation, loss and stitching, each checked against a reference."""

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
from medloom.methods.sat import loss as sat_loss
from medloom.methods.sat.augmentation import (
    augment_intensities,
    draw_augmentation,
    sharpened,
    zoomed,
)
from medloom.methods.sat.knowledge.method import statement_weights
from medloom.methods.sat.knowledge.network import region_means
from medloom.methods.sat.masks import MaskPacker, is_annotated, unpack_masks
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
    overrides = TINY[recipe] | {"data.sources": [*map(str, sources)]} | settings
    config, base = configure(Request.read(recipe, overrides))
    return build_training(
        *fit_preprocessor(config, select_training_cases(config, base), base), base
    )


@pytest.fixture(scope="module")
def two_sets(tmp_path_factory, term_base):
    """Returns nine scans with the left box, and one with the right box and an unused label."""
    folder = tmp_path_factory.mktemp("sets")
    write_data_set(folder / "few", 1, 0, labels={"right box": 1}, first_seed=20)
    description = folder / "few/dataset.json"
    description.write_text(description.read_text().replace('box": 1', 'box": 1, "left_box": 2'))
    return write_data_set(folder / "many", 9, 0, labels={"left box": 1}), folder / "few"


def test_data_sets_are_sampled_by_square_root_of_size_and_prompted_with_their_labels(
    two_sets, capsys
):
    training = training_of("sat-nano", two_sets, **{"sampling.data_sets.few": 2})
    assert "no training mask of few holds left box" in capsys.readouterr().err
    drawn = cases_of_update(Update(training, BatchSize(4000)), 0, 0)
    assert drawn.count(9) / 4000 == pytest.approx(2 / (2 + 3), abs=0.025)

    for seed, (case, term) in enumerate([(0, "left box"), (9, "right box")] * 10):
        sample = training.sample(case, np.random.default_rng(seed))
        assert [training.vocabulary.texts[n] for n in sample["texts"] if n >= 0] == [term]
        [masks] = unpack_masks({key: value[None] for key, value in sample.items()})
        assert masks[0].any()  # the published code never samples the foreground


def test_terms_are_sampled_by_the_square_root_of_their_scan_count(two_sets, terms):
    atlas = training_of("sat-knowledge", [terms, *two_sets]).atlas
    assert np.diff(atlas.summed_weights, prepend=0) == pytest.approx([3 / 9] * 9 + [1])


def test_statements_are_sampled_by_the_ratios_of_their_file():
    rows = [
        Statement(kind, "a", "b", file="x.json") for kind in ("definition", "synonym", "relation")
    ]
    rows = rows * 10 + [Statement("relation", "a", "b", file="other.csv")]
    assert statement_weights(rows, {"x": (0.5, 0.2)}).tolist() == [0.5, 0.5, 0.2] * 10 + [1]


@given(st.integers(1, 60), st.integers(0, 60), st.integers(0, 99))
def test_prompts_follow_the_published_rule(labels, present, seed):
    present = min(present, labels)
    drawn = draw_prompts(
        dict.fromkeys(range(labels)),
        range(present),
        SamplingSettings(),
        np.random.default_rng(seed),
    )
    counts = Counter(term < present for term in set(drawn))
    absent = min(max(32 - present, 0), present // 2 if present else 32, labels - present)
    assert (counts[True], counts[False], len(drawn)) == (min(present, 32), absent, counts.total())


@pytest.mark.parametrize("factor", [0.7, 0.93, 1.26])
def test_zoom_and_sharpening_match_monai(factor):
    from monai.transforms import GaussianSharpen, Zoom

    image = torch.from_numpy(np.random.default_rng(0).random((15, 12, 9), np.float32))
    for mode in ("area", "nearest"):
        assert np.allclose(
            zoomed(image, factor, mode), Zoom(factor, mode=mode)(image[None])[0], atol=1e-6
        )
    wide, narrow = np.array([1, 0.7, 0.8]), np.array([0.5, 0.6, 0.8]) * min(factor, 1)
    expected = GaussianSharpen(wide.tolist(), narrow.tolist(), 20)(image[None])[0]
    assert np.allclose(sharpened(image, wide, narrow, 20), expected, atol=2e-3)


def test_a_single_slice_is_sharpened_like_a_stack_of_its_copies():
    image, sigmas = torch.rand(12, 9, 1), ([1, 0.7, 0.8], [0.5, 0.6, 0.7])
    expected = sharpened(image.repeat(1, 1, 15), *sigmas, 20)[..., 7:8]
    torch.testing.assert_close(sharpened(image, *sigmas, 20), expected, atol=1e-3, rtol=0)


def test_the_atlas_stage_pools_the_masks_of_a_single_slice():
    levels = [torch.full((1, 1, side, side, 1), float(side)) for side in (8, 4, 2)]
    assert region_means(levels, torch.ones(1, 1, 8, 8, 1)).tolist() == [[[8, 4, 2]]]


@given(st.integers(0, 999))
def test_batched_augmentation_matches_monai_on_each_patch(seed):
    from monai.transforms import AdjustContrast, GaussianSharpen, Zoom

    rng, size = np.random.default_rng(seed), (15, 12, 9)
    settings = SatAugmentSettings(zoom=0.5, noise=0.5, sharpen=0.3, scale=0.5, gamma=(0.5, 0.5))
    samples = [
        draw_augmentation(size, settings, rng) | {"image": torch.from_numpy(image)}
        for image in rng.random((2, 1, *size), np.float32)
    ]
    for sample, actual in zip(
        samples, augment_intensities(collate_samples(samples, ["grain"])), strict=True
    ):
        image = Zoom(sample["zoom"].item(), mode="area")(sample["image"])
        if sample["grain"].numel():
            image = image + sample["grain"]
        if sample["sharpening"]:
            image = GaussianSharpen(*sample["sigmas"].tolist(), sample["sharpening"].item())(image)
        image = image * sample["scale"].item()
        for exponent in sample["exponents"].tolist():
            image = AdjustContrast(exponent)(image)
        assert np.allclose(actual, image, atol=0.01)


def test_the_chunked_loss_matches_the_full_loss_and_skips_ignored_voxels(monkeypatch):
    torch.manual_seed(0)
    vectors, features = (
        torch.randn(5, 3, requires_grad=True),
        torch.randn(3, 4, 3, 2, requires_grad=True),
    )
    targets, counted = torch.rand(5, 4, 3, 2) < 0.4, torch.ones(4, 3, 2, dtype=bool)
    targets[:, 3] = counted[3] = False
    expected = sat_loss.patch_terms([(vectors, features[:, :3])], targets[:, :3])
    monkeypatch.setattr(sat_loss, "LOGITS_PER_CHUNK", 50)
    actual = sat_loss.patch_terms([(vectors, features)], targets, counted)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(losses.sum(), (vectors, features)) for losses in (actual, expected))
    )


def test_the_unet_gives_the_same_output_in_low_memory_mode(monkeypatch):
    settings = PlainUNetSettings(widths=(4, 6, 8))
    encoder, decoder = unet.PlainNet(settings).double(), unet.PlainDecoder(settings).double()
    volumes = torch.randn(2, 1, 20, 8, 12, dtype=torch.float64) + 3
    expected = decoder(encoder(volumes))
    monkeypatch.setattr(unet, "MIN_VALUES_TO_SAVE_MEMORY", 0)
    monkeypatch.setattr(unet, "SLAB_THICKNESS", 6)
    with torch.no_grad():
        torch.testing.assert_close(decoder(encoder(volumes)), expected)


@given(st.integers(0, 999), st.tuples(*[st.sampled_from([0.3, 0.5, 1, 1.7])] * 3))
def test_skipping_low_probabilities_in_resampling_changes_no_mask(seed, zoom):
    rng = np.random.default_rng(seed)
    probabilities = rng.random((rng.integers(1, 11), 5, 4), np.float32) ** 6
    affine = np.diag([*zoom, 1.0])
    affine[:3, 3] = rng.integers(-2, 2, 3)
    target, source = Grid((25, 14, 11), affine), Grid(probabilities.shape, np.eye(4))
    coordinates = np.indices(target.shape).T * zoom + affine[:3, 3]
    covered = (
        ((coordinates >= -0.501) & (coordinates <= np.array(probabilities.shape) - 0.499)).all(-1).T
    )
    expected = map_coordinates(probabilities, coordinates.T, order=1, mode="nearest") * covered

    assert np.allclose(
        paste_regions(resample_regions(probabilities, source, target, 0), target.shape),
        expected,
        atol=1e-5,
    )
    assert np.array_equal(
        paste_regions(resample_regions(probabilities, source, target), target.shape) > 0.5,
        expected > 0.5,
    )


@given(st.integers(0, 999), st.sampled_from([5, 253, 254, 32767]))
def test_packed_masks_are_those_of_their_values(seed, highest):
    rng, structures = np.random.default_rng(seed), {7: [1, highest], 2: [highest], 4: [3]}
    mask = rng.choice([-1, 0, 1, 2, 3, highest, 32767], (5, 4, 3)).astype(np.int16)
    sample = MaskPacker([structures], max_masks=3).pack(mask, structures, [2, 7])
    batch = {key: value[None] for key, value in sample.items()}
    expected = [np.isin(mask, values) for values in ([highest], [1, highest], [])]
    np.testing.assert_array_equal(unpack_masks(batch)[0], expected)
    np.testing.assert_array_equal(is_annotated(batch)[0], mask != -1)


def test_the_more_probable_mask_wins():
    label_map = LabelMap((4,))
    for number, values in {3: [0.6, 0.9, 0.5, 0], 1: [0.7, 0.6, 0.2, 0.51]}.items():
        label_map.add(number, ((), np.array(values, np.float32)))
    assert label_map.classes.tolist() == [1, 3, 0, 1]


def test_sums_spilled_to_disk_match_those_in_memory(tmp_path, monkeypatch):
    in_memory = ProbabilityAccumulator(4, (6, 5, 4), tmp_path)
    monkeypatch.setattr(ProbabilityAccumulator, "MAX_BYTES", 0)
    spilled, rng = ProbabilityAccumulator(4, (6, 5, 4), tmp_path), np.random.default_rng(0)
    for number, start in [(2, 3), (0, 0), (2, 1), (0, 2)]:
        values = rng.random((3, 2, 4), np.float32)
        for sums in (in_memory, spilled):
            sums.add(number, np.s_[start : start + 3, 1:3, 0:4], values)
    assert np.array_equal([*map(spilled.read, range(4))], [*map(in_memory.read, range(4))])
    assert [in_memory.read(n).any() for n in range(4)] == [True, False, True, False]


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_batched_text_encoding_matches_transformers_on_each_text(phantoms, tmp_path, kind):
    model = write_base(tmp_path, kind)
    training = training_of("sat-nano", [phantoms], base=str(tmp_path))
    texts = [" ".join(WORDS[:count]) for count in (9, 1, 4, 10, 2)]
    embeddings = training.as_model(training.build_network().eval()).pooled(texts)
    for text, actual in zip(texts, embeddings, strict=True):
        ids = torch.tensor([[2, *(5 + WORDS.index(word) for word in text.split()), 3]])
        torch.testing.assert_close(
            actual, model(ids).last_hidden_state[0].mean(0), atol=1e-5, rtol=0
        )


def test_a_long_text_is_cropped_at_random_and_keeps_its_special_tokens(term_base):
    tokenizer, rng = Tokenizer(marked_tokenizer(str(term_base)), 5, 0), np.random.default_rng(0)
    drawn = Counter(
        tuple(tokenizer.encode_random_span(" ".join(WORDS[:7]), rng)) for _ in range(300)
    )
    assert set(drawn) == {(2, n, n + 1, n + 2, 3) for n in range(5, 10)}
    assert drawn[2, 5, 6, 7, 3] / 300 == pytest.approx(0.6, abs=0.08)
