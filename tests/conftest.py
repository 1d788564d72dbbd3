import gc
import os
from contextlib import closing
from pathlib import Path

# Several tests run at once. The libraries read these when they are loaded.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

import medloom
from medloom.engine.hardware import Hardware

from support import pictures as images
from support import reports as texts
from support import terms as words
from support.phantoms import TINY, write_data_set
from support.plots import no_subplots
from support.ranked import ProcessPair

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"
SAVE_FIGURE, SUBPLOTS = Figure.savefig, Figure.subplots


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for the tests marked on_device")


def pytest_configure():
    # At the default threshold, the collector keeps going through the libraries' million objects.
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    # Side by side and first, these stay with one worker, so the other starts no processes.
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
    """A cache of the tests' own."""
    os.environ["MEDLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _unrendered():
    """Figures are built but not painted, which would take half of a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        yield


@pytest.fixture
def rendered(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", SAVE_FIGURE)


@pytest.fixture
def no_plots(monkeypatch):
    """For tests that repeat runs whose reports others check."""
    monkeypatch.setattr(Figure, "subplots", no_subplots)


@pytest.fixture
def plots(no_plots, monkeypatch):
    """The exception in a module that uses `no_plots`."""
    monkeypatch.setattr(Figure, "subplots", SUBPLOTS)


@pytest.fixture(scope="session")
def in_two_processes(tmp_path_factory):
    """Makes a list of calls in both, and returns the first process's results."""
    with closing(ProcessPair(tmp_path_factory.mktemp("pair"))) as pair:
        yield pair


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """An nnU-Net folder of 8 train and 3 val cases. Tests must not change it."""
    return write_data_set(tmp_path_factory.mktemp("phantoms"))


@pytest.fixture(scope="session")
def segmenter(phantoms, tmp_path_factory):
    """A run that has learnt the phantoms, at a spacing that no phantom has."""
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
    """A table of 24 train and 12 val pictures. Tests must not change it."""
    return images.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def image_encoder(pictures, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("byol"), images.TINY["byol-small"]
    return medloom.train("byol-small", pictures, out, steps=30, set=settings).run


@pytest.fixture(scope="session")
def outlined(tmp_path_factory):
    """A folder of 10 train and 4 val pictures with masks. Tests must not change it."""
    return images.write_outlined(tmp_path_factory.mktemp("outlined"))


@pytest.fixture(scope="session")
def image_segmenter(outlined, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("flat"), images.FLAT | {"validate_every": 60}
    return medloom.train("segment-small", outlined, out, steps=120, set=settings).run


@pytest.fixture(scope="session")
def reports(tmp_path_factory):
    """A table of 24 train and 12 val pictures with reports, and the tiny bases."""
    texts.write_bases()
    return texts.write_reports(tmp_path_factory.mktemp("reports"))


@pytest.fixture(scope="session")
def term_base():
    """The folder of the tiny text encoder that SAT's recipes start from."""
    words.write_base()
    return words.BASE


@pytest.fixture(scope="session")
def terms(term_base, tmp_path_factory):
    return words.write_terms(tmp_path_factory.mktemp("terms"))


@pytest.fixture
def data_for(request):
    """The small data set that a recipe takes."""

    def data_for(recipe):
        get = request.getfixturevalue
        if recipe in words.TINY:
            both = [get("terms"), get("phantoms")]
            return both if "knowledge" in recipe else both[1]
        return get(
            "reports"
            if recipe in texts.TINY
            else "pictures"
            if recipe in images.TINY
            else "phantoms"
        )

    return data_for


@pytest.fixture
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real scans are not part of the project, and are not beside it")
    return REAL_DATA
