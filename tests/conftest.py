import gc
import os
from contextlib import closing
from pathlib import Path

# Tests run in parallel. The libraries read these variables at import.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

import medloom
from medloom.engine.hardware import Hardware

from support import pictures as pictures_support
from support import reports as reports_support
from support import terms as terms_support
from support.phantoms import TINY, write_data_set
from support.plots import no_subplots
from support.ranked import ProcessPair

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"
SAVE_FIGURE, SUBPLOTS = Figure.savefig, Figure.subplots


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for the tests marked on_device")
    parser.addoption("--all-plots", action="store_true", help="build the figures in every test")


def pytest_configure():
    # At the default threshold, the garbage collector keeps rescanning the libraries' objects.
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    # Sorted first, these tests stay on one worker, so the other worker starts no processes.
    items.sort(key=lambda item: "in_two_processes" not in item.fixturenames)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def device(request):
    hardware = Hardware(torch.device(request.config.getoption("device")), "fp32")
    with hardware.configured(threads=1, tf32=False):
        torch.backends.cudnn.benchmark = False  # each shape occurs once
        yield hardware.device


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Gives the tests a separate cache, and a separate key for patients' tokens."""
    os.environ["MEDLOOM_KEY_FILE"] = str(tmp_path_factory.mktemp("key") / "key")
    os.environ["MEDLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _without_plots(pytestconfig):
    """Building and rendering figures would take most of a tiny run, so tests opt in to each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        if not pytestconfig.getoption("all_plots"):
            patch.setattr(Figure, "subplots", no_subplots)
        yield


@pytest.fixture
def plots(monkeypatch):
    monkeypatch.setattr(Figure, "subplots", SUBPLOTS)


@pytest.fixture
def rendered(plots, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", SAVE_FIGURE)


@pytest.fixture(scope="session")
def in_two_processes(tmp_path_factory):
    """Runs a list of calls in two processes and returns the results of rank 0."""
    with closing(ProcessPair(tmp_path_factory.mktemp("pair"))) as pair:
        yield pair


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Returns an nnU-Net folder of 8 train and 3 val cases. Tests must not change it."""
    return write_data_set(tmp_path_factory.mktemp("phantoms"))


@pytest.fixture(scope="session")
def segmenter(phantoms, tmp_path_factory):
    """Returns a run trained on the phantoms, at a spacing that no phantom has."""
    settings = TINY["segment-small"] | {
        "preparation.spacing_mm": [1.25, 1.25, 2],
        "validate_every": 75,
    }
    return medloom.train(
        "segment-small", phantoms, tmp_path_factory.mktemp("seg"), steps=150, set=settings
    ).run


@pytest.fixture(scope="session")
def encoder(phantoms, tmp_path_factory):
    return medloom.train(
        "hyspark-small",
        phantoms,
        tmp_path_factory.mktemp("pre"),
        steps=4,
        set=TINY["hyspark-small"],
    ).run


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Returns a table of 24 train and 12 val images. Tests must not change it."""
    return pictures_support.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def measured(pictures):
    """Returns a table of the same images, each with a value."""
    rows = reports_support.read_rows(pictures)
    rows = [
        row | {"image": pictures.parent / row["image"], "value": n / 4}
        for n, row in enumerate(rows)
    ]
    (folder := pictures.parent.with_name("measured")).mkdir()
    return reports_support.write_rows(folder / "table.csv", rows)


@pytest.fixture(scope="session")
def image_encoder(pictures, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("byol"), pictures_support.TINY["byol-small"]
    return medloom.train("byol-small", pictures, out, steps=30, set=settings).run


@pytest.fixture(scope="session")
def outlined(tmp_path_factory):
    """Returns a folder of 10 train and 4 val images with masks. Tests must not change it."""
    return pictures_support.write_outlined(tmp_path_factory.mktemp("outlined"))


@pytest.fixture(scope="session")
def image_segmenter(outlined, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("flat"), pictures_support.FLAT | {"validate_every": 60}
    return medloom.train("segment-small", outlined, out, steps=120, set=settings).run


@pytest.fixture(scope="session")
def reports(tmp_path_factory):
    """Writes the tiny base models, and a table of 24 train and 12 val images with reports."""
    reports_support.write_bases()
    return reports_support.write_reports(tmp_path_factory.mktemp("reports"))


@pytest.fixture(scope="session")
def term_base():
    """Returns the folder of the tiny text encoder that SAT's recipes start from."""
    terms_support.write_base()
    return terms_support.BASE


@pytest.fixture(scope="session")
def terms(term_base, tmp_path_factory):
    return terms_support.write_terms(tmp_path_factory.mktemp("terms"))


@pytest.fixture
def data_for(request):
    """Returns a function that gives the small data set for a recipe."""

    def data_for(recipe):
        get = request.getfixturevalue
        if recipe in terms_support.TINY:
            sources = [get("terms"), get("phantoms")]
            return sources if "knowledge" in recipe else sources[1]
        if recipe.startswith("regress"):
            return get("measured")
        return get(
            "reports"
            if recipe in reports_support.TINY
            else "pictures"
            if recipe in pictures_support.TINY
            else "phantoms"
        )

    return data_for


@pytest.fixture
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real scans are not part of the project, and are not beside it")
    return REAL_DATA
