"""Volumes and masks keep their geometry through NRRD, MetaImage and DICOM files."""

import bz2
import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given, settings

import medloom
from medloom.data.checks import check_cases
from medloom.io.formats.nifti import write_nifti

from support.dicom import LPS, write_enhanced, write_series
from support.geometry import affines, assert_read_as, assert_same_in_patient, found_in, only_case
from support.phantoms import phantom, save
from support.pictures import write_table

VOXELS = np.random.default_rng(0).permutation(7 * 5 * 4).reshape(7, 5, 4).astype(np.int16)


def write_itk(path, voxels, affine, compressed=False):
    image = sitk.GetImageFromArray(np.ascontiguousarray(voxels.T))
    axes, spacing = (LPS @ affine)[:3], np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing)
    image.SetOrigin(axes[:, 3])
    image.SetDirection((axes[:, :3] / spacing).ravel())
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(image, path, compressed)
    return path


def write_nrrd(path, voxels, affine, space="RAS"):
    """Writes a NRRD file from the format's specification, without ITK."""
    signs = [1 if letter in "RAS" else -1 for letter in space]
    x, y, z, origin = (f"({','.join(map(str, column * signs))})" for column in affine[:3].T)
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\nspace: {space}\nendian: big\nencoding: gzip\n"
        f"sizes: {' '.join(map(str, voxels.shape))}\n"
        f"space directions: {x} {y} {z}\nspace origin: {origin}\n\n"
    )
    path.write_bytes(header.encode() + gzip.compress(voxels.astype(">i2").tobytes("F")))
    return path


WRITERS = {
    "a.nii.gz": save,
    "a.mha": lambda *arguments: write_itk(*arguments, compressed=True),
    "a.mhd": lambda *arguments: write_itk(*arguments, compressed=True),
    "a.nhdr": write_itk,
    "ras.nrrd": write_nrrd,
    "las.nrrd": lambda *arguments: write_nrrd(*arguments, space="LAS"),
    "series": write_series,
    "enhanced.dcm": lambda path, voxels, affine: write_enhanced(path, [voxels], affine),
}


@pytest.mark.parametrize("name", WRITERS)
@given(affine=affines())
@settings(max_examples=12)
def test_reading_and_writing_a_volume_preserves_its_geometry(tmp_path_factory, name, affine):
    folder = tmp_path_factory.mktemp("volume")
    WRITERS[name](folder / name, VOXELS, affine)
    assert_read_as(folder, VOXELS, affine)

    loaded = only_case(folder)
    write_nifti(
        folder / "out.nii",
        loaded.in_original_orientation(loaded.image.voxels[0]),
        loaded.scans[0].header,
    )
    written = nib.load(folder / "out.nii")
    assert written.shape == VOXELS.shape
    assert_same_in_patient(written.get_fdata(), written.affine, VOXELS, affine)


@given(affine=affines())
@settings(max_examples=12)
def test_a_mask_of_any_format_and_axis_order_aligns_with_its_series(tmp_path_factory, affine):
    folder = tmp_path_factory.mktemp("pair")
    write_series(folder / "images" / "a", VOXELS, affine)
    write_itk(folder / "labels" / "a.mha", VOXELS.transpose(2, 0, 1), affine[:, [2, 0, 1, 3]])
    loaded = only_case(folder)
    np.testing.assert_array_equal(loaded.mask, loaded.image.voxels[0])


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd"])
def test_a_flipped_bit_in_compressed_voxels_is_detected(tmp_path, name):
    write_itk(tmp_path / name, phantom(0)[0], np.eye(4), compressed=True)
    data = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    damaged = bytearray(data.read_bytes())
    damaged[-3000] ^= 1
    data.write_bytes(damaged)
    assert "damaged" in medloom.inspect(tmp_path).problems[0]["message"]


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr"])
def test_a_changed_raw_file_is_not_taken_from_the_cache(segmenter, tmp_path, name):
    image, _, affine = phantom(0)
    scan = write_itk(tmp_path / "in" / name, image, affine)
    before = medloom.predict(segmenter, scan, tmp_path / "out")
    scan.with_suffix(".raw").write_bytes(np.roll(image, 3, 2).tobytes("F"))
    after = medloom.predict(segmenter, scan, tmp_path / "out")
    assert not after.kept and after.volumes_ml != before.volumes_ml


def test_a_4d_nrrd_is_read_only_if_its_channels_are_named(tmp_path):
    (tmp_path / "imagesTr").mkdir()
    channels = [sitk.GetImageFromArray(voxels.T.copy()) for voxels in (VOXELS, -VOXELS)]
    sitk.WriteImage(sitk.Compose(channels), tmp_path / "imagesTr" / "a.nrrd")
    assert "4D" in medloom.inspect(tmp_path).problems[0]["message"]

    (tmp_path / "dataset.json").write_text(
        '{"modality": {"0": "T1", "1": "T2"}, "training": [{"image": "imagesTr/a.nrrd"}]}'
    )
    np.testing.assert_array_equal(only_case(tmp_path).scans[0].volume.voxels, [VOXELS, -VOXELS])


def test_centimetre_units_and_minimal_slicer_headers_are_read(tmp_path):
    scan = write_nrrd(tmp_path / "a.nrrd", VOXELS, np.diag([0.1, 0.2, 0.3, 1]))
    scan.write_bytes(
        scan.read_bytes().replace(b"endian", b'space units: "cm" "cm" "cm"\nendian', 1)
    )
    segmentation = write_nrrd(tmp_path / "a.seg.nrrd", VOXELS % 3, np.diag([1, 2, 3, 1]))
    assert medloom.inspect(tmp_path).labels == {"1": 1, "2": 1}

    fields = "".join(f"Segment{n}_Name:=s{n}\nSegment{n}_LabelValue:={n + 1}\n" for n in range(2))
    segmentation.write_bytes(
        segmentation.read_bytes().replace(b"endian", f"{fields}endian".encode(), 1)
    )
    np.testing.assert_array_equal(only_case(tmp_path).mask, VOXELS % 3)


OBLIQUE = np.array([[0, 1.6, 1.8, 5], [-1, 0, 0, 7], [0, -1.2, 2.4, -9], [0, 0, 0, 1]])


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
def test_a_nrrd_in_bzip2_is_read_unless_it_is_truncated(tmp_path, name):
    path = write_nrrd(tmp_path / name, VOXELS, OBLIQUE)
    header = path.read_bytes().partition(b"\n\n")[0].replace(b"gzip", b"bzip2")
    content = bz2.compress(VOXELS.astype(">i2").tobytes("F"))
    data = path if name == "a.nrrd" else tmp_path / "a.raw.bz2"
    path.write_bytes(header + b"\ndata file: a.raw.bz2\n")
    data.write_bytes(header + b"\n\n" + content if data == path else content)
    assert_read_as(tmp_path, VOXELS, OBLIQUE)

    data.write_bytes(data.read_bytes()[:-9])
    assert "damaged" in medloom.inspect(tmp_path).problems[0]["message"]


@pytest.mark.parametrize(("kind", "suffix"), [(nib.Nifti1Pair, ""), (nib.Nifti2Pair, ".gz")])
def test_a_nifti_pair_is_one_scan_or_mask_under_either_name(tmp_path, kind, suffix):
    nib.save(kind(VOXELS, OBLIQUE), tmp_path / f"a.img{suffix}")
    nib.save(kind(VOXELS, OBLIQUE), tmp_path / f"a_seg.img{suffix}")
    assert_read_as(tmp_path, VOXELS, OBLIQUE)
    assert not found_in(tmp_path).problems
    table = write_table(tmp_path / "t.csv", "image,mask", f"a.img{suffix},a_seg.hdr{suffix}")
    loaded = only_case(table)
    np.testing.assert_array_equal(loaded.mask, loaded.image.voxels[0])
    write_nifti(tmp_path / "out.nii", VOXELS, loaded.scans[0].header)
    assert_read_as(tmp_path / "out.nii", VOXELS, OBLIQUE)

    (tmp_path / f"a_seg.img{suffix}").unlink()
    assert "needs a_seg.img" in medloom.inspect(table).problems[0]["message"]


def test_an_analyze_mask_is_laid_on_its_scan_with_a_warning(tmp_path):
    save(tmp_path / "a.nii", VOXELS, OBLIQUE)
    nib.save(nib.AnalyzeImage(VOXELS, np.diag([1, 2, 3, 1])), tmp_path / "a_seg.img")
    loaded = only_case(tmp_path)
    np.testing.assert_array_equal(loaded.mask, loaded.image.voxels[0])
    assert "voxel for voxel" in loaded.warnings[0].message


MICRONS = {"PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 2000, "axes": "ZYX"}
IMAGEJ = {"axes": "ZYX", "spacing": 2000, "unit": "micron"}


@pytest.mark.parametrize(
    ("options", "spacing_file"),
    [
        ({"ome": True, "metadata": MICRONS}, None),
        ({"imagej": True, "resolution": (1 / 500, 1 / 250), "metadata": IMAGEJ}, None),
        ({"metadata": None}, "a.json"),
        ({"ome": True, "metadata": MICRONS | {"PhysicalSizeZ": 1}}, "spacing.json"),
    ],
)
def test_a_tiff_stack_with_a_spacing_is_a_volume(tmp_path, options, spacing_file):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    tifffile.imwrite(tmp_path / "images/a_0000.tif", VOXELS.T, photometric="minisblack", **options)
    for page in VOXELS.T:
        tifffile.imwrite(tmp_path / "labels/a.tif", page, append=True)
    if spacing_file:
        (tmp_path / "images" / spacing_file).write_text('{"spacing": [2, 0.25, 0.5]}')
    assert_read_as(tmp_path, VOXELS, np.diag([-0.5, -0.25, 2, 1]))
    loaded = only_case(tmp_path)
    np.testing.assert_array_equal(loaded.mask, loaded.image.voxels[0])
    assert len(loaded.warnings) == 1


def test_a_tiff_stack_without_a_spacing_is_told_how_to_get_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOXELS.T, photometric="minisblack")
    assert "spacing.json" in medloom.inspect(tmp_path).problems[0]["message"]
    for spacing in (2, 30):
        (tmp_path / "spacing.json").write_text(f'{{"spacing": [{spacing}, 1, 1]}}')
        [checked] = check_cases(found_in(tmp_path).cases).cases
        assert checked.stats.spacing_mm == (1, 1, spacing)

    content = (tmp_path / "a.tif").read_bytes()
    for length in (len(content) - 300, 600):
        (tmp_path / "a.tif").write_bytes(content[:length])
        assert "damaged" in medloom.inspect(tmp_path).problems[0]["message"]
