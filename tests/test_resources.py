"""Limits on cores and memory, passes over large volumes, and models that output NaN."""

import hashlib
import os
import sys
import threading
import time
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors.torch import load_file, save_file

import medloom
from medloom.core import memory, resources
from medloom.core.console import map_in_threads
from medloom.data import stats
from medloom.data.masks import values_in
from medloom.data.preprocessing import resample
from medloom.data.reading import array_digest, load_case, load_mask
from medloom.inference.finite import require_finite
from medloom.inference.model import LoadedModel
from medloom.io.formats import nifti
from medloom.methods.loading import load_model
from medloom.tasks.segmentation.task import Segmentation

from support.geometry import found_in, only_case
from support.phantoms import TINY, phantom, save
from support.pictures import picture, save_picture

GB = 2**30
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the limits are read from /proc")


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@on_linux
@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 64 * GB),
        (
            {
                "self/cgroup": "0::/job/step",
                "job/step/memory.max": "max",
                "job/step/memory.current": GB,
                "job/memory.max": 8 * GB,
                "job/memory.current": 5 * GB,
                "job/memory.stat": f"anon {3 * GB}\nactive_file {GB}\ninactive_file {GB}",
            },
            5 * GB,
        ),
        (
            {
                "self/cgroup": "5:cpu:/other\n4:memory:/docker/hidden\n0::/",
                "memory/memory.limit_in_bytes": 4 * GB,
                "memory/memory.usage_in_bytes": 3 * GB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
            },
            2 * GB,
        ),
    ],
    ids=["no limit", "cgroup v2 under SLURM", "cgroup v1 in a container"],
)
def test_free_memory_is_the_tightest_limit(tmp_path, monkeypatch, files, free):
    write_files(tmp_path, files | {"meminfo": f"MemTotal: 1 kB\nMemAvailable:  {64 * 2**20} kB"})
    monkeypatch.setattr(resources, "PROC", tmp_path)
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    assert (resources.free_memory(), resources.free_memory(4)) == (free, free / 4)

    write_files(tmp_path, {"self/status": f"VmSize:\t{2**20} kB"})
    monkeypatch.setattr("resource.getrlimit", lambda _: (2 * GB, 2 * GB))
    assert resources.free_memory() == GB


@on_linux
@pytest.mark.parametrize(("launcher_cores", "cores"), [(8, 2), (64, 8)])
def test_processes_divide_the_cores_unless_their_launcher_did(monkeypatch, launcher_cores, cores):
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {*range(launcher_cores if pid else 8)})
    assert resources.cores_per_process(4) == cores
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")  # the tasks share what the job was granted
    assert resources.cores_per_process(4) == 2


@pytest.mark.parametrize(
    ("cores", "free", "at_once"), [(4, 99 * GB, 4), (2, 99 * GB, 2), (4, 7 * GB, 2), (4, GB, 1)]
)
def test_threads_read_only_as_many_scans_as_fit(monkeypatch, cores, free, at_once):
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    monkeypatch.setattr(memory, "free_memory", lambda _=1: free)
    together, reading, counts = threading.Barrier(at_once, timeout=20), set(), []

    def read(number):
        memory.claim_memory(GB)
        reading.add(number)
        together.wait()
        time.sleep(0.01)
        counts.append(len(reading))
        reading.remove(number)
        return number

    assert map_in_threads("", read, range(8), 4) == [*range(8)]
    assert max(counts) == at_once


def test_threads_that_claim_twice_do_not_wait_for_each_other(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 2)
    monkeypatch.setattr(memory, "free_memory", lambda _=1: 2 * memory.HEADROOM * GB)
    together = threading.Barrier(2, timeout=20)

    def read(number):
        memory.claim_memory(GB)
        together.wait()
        memory.claim_memory(GB)
        return number

    assert map_in_threads("", read, range(2), 2) == [0, 1]


@pytest.fixture(scope="module")
def model(phantoms, tmp_path_factory):
    out = tmp_path_factory.mktemp("brief")
    return medloom.train("segment-small", phantoms, out, steps=1, set=TINY["segment-small"]).model


@pytest.fixture
def scans(tmp_path):
    for seed, name in enumerate(["a", "large", "z"]):
        scan, _, affine = phantom(seed)
        save(tmp_path / "scans" / f"{name}.nii", scan, affine)
    return tmp_path / "scans"


@pytest.mark.parametrize("name", ["large.nii.gz", "large.nrrd", "large.png"])
def test_a_header_that_needs_more_than_the_free_memory_is_refused(tmp_path, monkeypatch, name):
    shape = (2100, 2100) if name.endswith("png") else (200, 210, 220)
    sitk.WriteImage(sitk.Image(shape, sitk.sitkUInt8), tmp_path / name, useCompression=True)
    monkeypatch.setattr(memory, "free_memory", lambda _=1: 30e6)
    with pytest.raises(medloom.UserError, match=rf"{name} is too large.* 0.03 GB is free. Crop"):
        only_case(tmp_path)


def allocate_with_numpy():
    np.empty(2**60, np.uint8)


def allocate_with_torch():
    torch.empty(2**60, dtype=torch.uint8)


def allocate_on_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")


def fail_on_the_large_scan(monkeypatch, owner, name, allocate):
    original = getattr(owner, name)

    def failing(*arguments):
        if "large.nii" in repr([getattr(value, "case", value) for value in arguments]):
            allocate()
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("owner", "name", "allocate", "remedy"),
    [
        (resample, "preprocess_volume", allocate_with_numpy, "more memory"),
        (Segmentation, "segment", allocate_with_torch, "more memory"),
        (Segmentation, "segment", allocate_on_gpu, "--device cpu"),
    ],
)
def test_a_failed_allocation_costs_one_mask(
    model, scans, tmp_path, monkeypatch, owner, name, allocate, remedy
):
    fail_on_the_large_scan(monkeypatch, owner, name, allocate)
    with pytest.raises(medloom.UserError, match=f"large.nii is too large .*{remedy}"):
        medloom.predict(model, scans, tmp_path / "out")
    assert {path.name for path in tmp_path.glob("out/*.nii.gz")} == {"a.nii.gz", "z.nii.gz"}


def test_a_failed_allocation_costs_one_case_of_inspect(scans, monkeypatch):
    fail_on_the_large_scan(monkeypatch, stats, "_file_stats", allocate_with_numpy)
    summary = medloom.inspect(scans).as_dict()
    [problem] = [entry for entry in summary["problems"] if entry["severity"] == "error"]
    assert "large.nii" in problem["path"] and "too large for the memory" in problem["message"]


def test_a_batch_that_does_not_fit_is_embedded_one_by_one(image_encoder, tmp_path, monkeypatch):
    for seed in range(3):
        save_picture(tmp_path / "in" / f"{seed}.png", picture(seed))
    arguments = {"inputs": tmp_path / "in", "precision": "fp32"}
    expected = medloom.embed(image_encoder, out=tmp_path / "a.npz", **arguments).embeddings
    embed = LoadedModel.embed
    monkeypatch.setattr(
        LoadedModel, "embed", lambda m, rows: allocate_with_torch() if rows[1:] else embed(m, rows)
    )
    actual = medloom.embed(image_encoder, out=tmp_path / "b.npz", **arguments).embeddings
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("with_mask", [False, True])
def test_statistics_of_a_volume_match_plain_versions(tmp_path, with_mask):
    rng, shape = np.random.default_rng(0), (70, 90, 75)
    ct = rng.integers(-1000, 1000, shape, np.int16)
    affine = np.array([[0, 0, -2.0, 5], [1, 0, 0, 7], [0, 1.5, 0, 9], [0, 0, 0, 1]])
    save(tmp_path / "images/a.nii", ct, affine)
    if with_mask:
        save(tmp_path / "labels/a.nii", rng.choice(np.uint8([0, 2, 200]), shape), affine)
    [case] = found_in(tmp_path).cases
    loaded, found = load_case(case), stats.case_stats(case)
    [values] = loaded.image.voxels

    foreground = values[loaded.mask > 0 if with_mask else values > -800]
    sample = foreground[:: foreground.size // 100_000]
    quantiles = np.quantile(sample, np.arange(0.001, 1, 0.002))
    np.testing.assert_allclose(found.ct_quantiles, [quantiles], atol=0.001)
    centre = [np.average(axis, weights=ct - ct.min()) for axis in np.indices(shape)]
    assert found.items[0].center == pytest.approx(nib.affines.apply_affine(affine, centre))
    if with_mask:
        assert (loaded.mask.dtype, found.mask_values) == (np.int16, (2, 200))
        alone = load_mask(case, found.stored_grid)
        assert np.array_equal(alone.mask, loaded.mask)
        assert np.array_equal(alone.image.affine, loaded.image.affine)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 3, 1, 2), (1, 2, 0, 3)])
def test_digests_and_values_do_not_depend_on_the_memory_order(axes):
    array = np.random.default_rng(0).integers(-1, 40_000, (2, 37, 45, 50), np.int32)
    stored = array.transpose(axes).copy().transpose(np.argsort(axes))[:, ::-1]
    plain = hashlib.sha256(str(stored.shape).encode() + stored.tobytes()).hexdigest()[:20]
    assert array_digest(stored) == plain
    assert values_in(stored) == np.unique(stored[stored > 0]).tolist()


@pytest.mark.parametrize("stored", ["<i2", ">i2", "<u4", "<f8"])
@pytest.mark.parametrize("scaling", [(1, 0), (0.37, -1024.1)])
def test_nifti_read_in_chunks_has_the_bits_that_nibabel_gives(
    tmp_path, monkeypatch, stored, scaling
):
    voxels = np.random.default_rng(0).uniform(0, 30_000, (9, 7, 5, 2)).astype(stored)
    header = nib.Nifti1Header(endianness=stored[0])
    image = nib.Nifti1Image(voxels, np.eye(4), header, dtype=stored)
    image.header.set_slope_inter(*scaling)
    nib.save(image, path := tmp_path / "a.nii.gz")
    monkeypatch.setattr(nifti, "_VOXELS_PER_READ", 100)
    expected = np.moveaxis(nib.load(path).get_fdata(dtype=np.float32), -1, 0)
    assert nifti.read_nifti(path, 2).volume.voxels.tobytes() == expected.tobytes()
    as_mask = nifti.read_nifti(path, 2, keep_integers=True).volume.voxels
    assert np.array_equal(as_mask, expected)


def diverged(model, folder):
    """Returns a copy of a model whose weights are finite, but so large that it overflows."""
    folder.mkdir()
    for path in filter(os.path.isfile, model.iterdir()):
        (folder / path.name).write_bytes(path.read_bytes())
    [file] = folder.glob("*.safetensors")
    weights = load_file(model / file.name)
    save_file(
        {
            k: v.sign() * 3e38 if v.ndim > 1 and v.is_floating_point() else v
            for k, v in weights.items()
        },
        file,
    )
    return folder


def test_a_model_that_outputs_nan_is_an_error(model, phantoms, scans, tmp_path):
    broken = diverged(model, tmp_path / "broken")
    calls = [
        lambda: medloom.predict(broken, scans, tmp_path / "out"),
        lambda: medloom.predict(model, scans, tmp_path / "both", ensemble=broken),
        lambda: medloom.evaluate(broken, phantoms),
        lambda: medloom.embed(broken, scans, tmp_path / "e.npz"),
        lambda: medloom.load(broken).predict(scans / "a.nii"),
        lambda: medloom.load(broken).embed(scans / "a.nii"),
    ]
    for call in calls:
        with pytest.raises(medloom.UserError, match=r"broken outputs NaN.*--precision fp32"):
            call()
    assert not [*tmp_path.glob("*/*.nii.gz"), *tmp_path.glob("*.npz")]
    require_finite(replace(load_model(broken, "cpu", "fp32"), folder=None), [np.nan])  # in training


def test_a_prompted_model_that_outputs_nan_is_an_error(phantoms, term_base, scans, tmp_path):
    run = medloom.train("sat-small", phantoms, tmp_path / "run", steps=1, set=TINY["sat-small"])
    with pytest.raises(medloom.UserError, match="broken outputs NaN"):
        medloom.predict(
            diverged(run.model, tmp_path / "broken"), scans, tmp_path / "out", modality="mr"
        )
    assert not [*tmp_path.glob("out/*.nii.gz")]
