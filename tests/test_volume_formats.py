"""Volumes and masks keep their geometry through NRRD, MetaImage and DICOM files."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings

import medloom

from support.dicom import LPS, write_enhanced, write_series
from support.geometry import affines, assert_read_as, assert_same_in_patient, only_case
from support.phantoms import phantom, save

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
    from medloom.io.formats.nifti import write_nifti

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
