"""Near-duplicates: their signatures, the search for them, and what `inspect` says about them."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy.ndimage import zoom

import medloom
from medloom.data import duplicates
from medloom.data.discover import discover
from medloom.data.duplicates import near_duplicate_groups, near_duplicate_pairs
from medloom.data.patients import split_cases
from medloom.data.settings import data_settings
from medloom.data.signatures import SIDE, signature_of
from medloom.data.similarity import similarities
from medloom.data.splits import assign_splits

from support.copies import CHANGES, all_at_once, annotated, cropped, recompressed, rescaled, tissue
from support.phantoms import phantom, save
from support.pictures import outline, picture, save_picture, write_table


def signatures(images):
    return [signature_of(np.atleast_3d(image)) for image in images]


def changed(pixels, change=all_at_once, seed=0):
    return np.asarray(change(Image.fromarray(pixels), np.random.default_rng(seed)))


def messages(data):
    return [problem["message"] for problem in medloom.inspect(data).problems]


@pytest.fixture(scope="module")
def originals():
    images = [*map(tissue, range(30))]
    assert np.corrcoef([image.ravel() for image in images]).min() > 0.8  # as X-rays are alike
    return images


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_found_among_images_that_look_alike(originals, change):
    copies = [changed(originals[index], change, index) for index in range(10)]
    assert near_duplicate_pairs(signatures(originals + copies)) == [(n, n + 30) for n in range(10)]


def test_colour_and_bit_depth_do_not_hide_a_copy(originals):
    grey = originals[0]
    images = [grey, grey[..., None] * [1, 0.8, 0.5], grey.astype(np.uint16) * 257, originals[1]]
    assert near_duplicate_groups(signatures(images)) == [[0, 1, 2]]


def test_black_margins_neither_hide_a_copy_nor_make_images_alike(originals):
    padded = [np.pad(image, 90) for image in originals]
    assert near_duplicate_pairs(
        signatures([*padded, changed(padded[4], annotated), originals[7]])
    ) == [(4, 30), (7, 31)]


def test_resampled_padded_and_cropped_volumes_are_found():
    volumes = [tissue(seed, (56, 48, 20), grain=1) - 1000.0 for seed in range(5)]
    volumes += [
        zoom(volumes[0], (1.4, 0.8, 2), order=1, mode="nearest"),
        np.pad(volumes[1] + 2000, [(30, 0), (5, 9), (0, 4)]),
        np.pad(volumes[1] + 2000, 3),
        volumes[2][2:, :-2, 1:],
    ]
    groups = near_duplicate_groups([signature_of(volume[None]) for volume in volumes])
    assert [0, 5] in groups and [2, 8] in groups
    assert [group[-2:] for group in groups if 6 in group] == [[6, 7]] and len(groups) == 3


@pytest.mark.parametrize("noise", [0, 1, 2, 5])
def test_simple_shapes_match_only_their_exact_copies(noise):
    rng, (y, x) = np.random.default_rng(0), np.ogrid[:64, :64]
    discs = [np.hypot(y - 30, x - 28 - n % 5) < 15 + n // 5 / 2 for n in range(40)]
    images = [60 + 120 * disc + (x + y) / 4 + rng.normal(0, noise, disc.shape) for disc in discs]
    assert near_duplicate_pairs(signatures([*images, images[3]])) == [(3, 40)]


def test_blank_images_and_the_other_tests_images_raise_no_alarm():
    images = [np.full((40, 50), level) for level in (0, 0, 7, 7, 255)]
    images += [*map(picture, range(40)), *(outline(seed)[0] for seed in range(40))]
    volumes = [signature_of(phantom(seed)[0][None]) for seed in range(40)]
    assert near_duplicate_pairs(signatures(images) + volumes) == []


@given(
    arrays(
        st.sampled_from([np.uint8, np.int16, np.float32]),
        array_shapes(min_dims=3, max_dims=4, max_side=20),
        elements=st.integers(0, 255),
    )
)
def test_any_scan_matches_itself_unless_it_is_blank(values):
    pairs = near_duplicate_pairs([signature_of(values), signature_of(np.asfortranarray(values))])
    grey = values[0] if values.ndim == 4 else values.sum(2, float)
    assert pairs == ([(0, 1)] if np.ptp(grey) else [])


@pytest.fixture(scope="module")
def mixed(originals):
    """Two tight clusters of one image, each larger than a list of neighbours, and some pairs."""
    bases = [originals[0], changed(originals[0], cropped)]
    copies = [changed(base, recompressed, seed) for base in bases for seed in range(6)]
    copies += [changed(originals[index], seed=index) for index in range(1, 6)]
    return signatures(originals + copies)


@settings(max_examples=5)
@given(st.permutations(range(47)))
def test_groups_do_not_depend_on_order_or_on_unrelated_scans(mixed, order):
    order = [index for index in order if not 10 <= index < 10 + order[0] % 20]
    groups = near_duplicate_groups([mixed[index] for index in order])
    found = sorted(sorted(order[index] for index in group) for group in groups)
    assert found == [[0, *range(30, 42)], *([n, n + 41] for n in range(1, 6))]


def test_the_forest_finds_what_a_comparison_of_all_pairs_finds(mixed, monkeypatch):
    monkeypatch.setattr(duplicates, "LEAF_SIZE", 8)
    chosen = mixed[1:31] + mixed[42:]
    thumbnails = np.frombuffer(b"".join(chosen), np.uint8).reshape(-1, SIDE, SIDE)
    pairs = np.array([*combinations(range(len(chosen)), 2)])
    pairs = pairs[similarities(*thumbnails[pairs.T]) >= duplicates.MIN_SIMILARITY]
    assert len(pairs) == 5 and near_duplicate_pairs(chosen) == [*map(tuple, pairs)]


def test_the_number_of_comparisons_is_linear_when_all_images_are_copies(originals, monkeypatch):
    compared = []

    def counting(first, second):
        compared.append(len(first))
        return similarities(first, second)

    monkeypatch.setattr(duplicates, "similarities", counting)
    rng = np.random.default_rng(0)
    noisy = signatures(originals[0] + rng.normal(0, 3, originals[0].shape) for _ in range(200))
    assert near_duplicate_groups(noisy * 50) == [[*range(10_000)]]
    assert 199 <= sum(compared) < 10 * 200


def write_copies(folder, heading, *cells):
    """Writes a table of an image, its near-duplicate, and its exact copy, as far as `cells` go."""
    images = tissue(0), changed(tissue(0), rescaled), tissue(0)
    for name, pixels in zip("abc", images, strict=True):
        save_picture(folder / f"{name}.png", pixels)
    rows = [f"{name}.png,{row}" for name, row in zip("abc", cells, strict=False)]
    return write_table(folder / "table.csv", f"image,{heading}", *rows)


def test_inspect_names_the_original_the_splits_and_both_labels(tmp_path):
    table = write_copies(tmp_path, "label,split", "benign,train", "malignant,val")
    result = medloom.inspect(table)
    [problem] = result.problems
    assert (problem["path"], problem["severity"]) == (str(tmp_path / "b.png"), "warning")
    assert "a.png, in val and train" in problem["message"]
    assert "conflict: malignant here, but benign there" in problem["message"]
    assert "2 scans in 1 group of duplicates or near-duplicates, 1 with conflicting" in str(result)


@pytest.mark.parametrize(
    ("heading", "first", "second", "conflicts"),
    [
        ("label,patient", "cyst,p1", "cyst,p1", []),
        ("label,patient", "cyst,p1", "mole,p1", [True]),
        ("label,patient", "cyst,p1", "cyst,p2", [False]),
        ("label,patient", ",p1", "cyst,p2", [False]),
        ("edema,nodule", "1,0", "1,1", [True]),
        ("edema,nodule", "1,-1", "1,1", [False]),
    ],
)
def test_patients_and_labels_decide_the_warning(tmp_path, heading, first, second, conflicts):
    found = messages(write_copies(tmp_path, heading, first, second))
    found = [message.replace(str(tmp_path), "") for message in found if "near-dupl" in message]
    assert ["conflict" in message for message in found] == conflicts


@pytest.mark.parametrize(("label", "conflicts"), [("cyst", 0), ("mole", 1)])
def test_an_exact_copy_is_reported_once(tmp_path, label, conflicts):
    found = messages(write_copies(tmp_path, "label,patient", "cyst,p1", "cyst,p1", f"{label},p2"))
    assert len(found) == 1 + conflicts and "c.png is a duplicate" in found[0]
    assert all("mole here, but cyst there" in message for message in found[1:])


def test_an_empty_mask_conflicts_with_a_lesion(tmp_path):
    for name, pixels, value in (("a", tissue(0), 1), ("b", changed(tissue(0)), 0)):
        save_picture(tmp_path / "images" / f"{name}.png", pixels)
        save_picture(tmp_path / "masks" / f"{name}.png", np.uint8(pixels > 150) * np.uint8(value))
    (tmp_path / "labels.json").write_text('{"1": "lesion"}')
    [message] = messages(tmp_path)
    assert "an empty mask here, but a mask with lesion there" in message


def test_inspect_finds_a_resampled_volume_that_is_stored_in_another_orientation(tmp_path):
    volume = tissue(0, (56, 48, 20), grain=1)
    finer = zoom(volume, (1.5, 1.5, 1), order=1, mode="nearest")
    save(tmp_path / "a.nii", volume)
    save(tmp_path / "b.nii", finer.transpose(2, 0, 1), np.eye(4)[:, [2, 0, 1, 3]])
    save(tmp_path / "c.nii", tissue(1, volume.shape, grain=1))
    [message] = messages(tmp_path)
    assert "b.nii is a near-duplicate of" in message and "a.nii" in message


def test_inspect_prints_the_split_that_training_makes(tmp_path, originals):
    for index, image in enumerate(originals[:12]):
        save_picture(tmp_path / "data" / "cyst" / f"a{index}.png", image)
        save_picture(tmp_path / "data" / "mole" / f"b{index}.png", image[2:])
    settings = data_settings(tmp_path / "data", None)
    cases = discover(settings).cases
    grouped, by_image = (
        sum(case.split == "val" for case in split)
        for split in (split_cases(cases, settings, with_masks=False), assign_splits(cases))
    )
    assert grouped != by_image
    assert f"{24 - grouped} train, {grouped} val" in str(medloom.inspect(tmp_path / "data"))


@pytest.mark.slow
def test_real_data_has_copies_only_where_they_are_known(real_data):
    for name in ("chest", "hippocampus", "head-neck"):
        assert not [message for message in messages(real_data / name) if "duplicate" in message]
    found = [message for message in messages(real_data / "breast") if "near-duplicate" in message]
    assert 100 < len(found) < 200
    assert any("malignant here, but benign there" in message for message in found)
