"""Downloads and unpacks the bundle's wheels. It imports only the standard library."""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

BUNDLE = Path(__file__).resolve().parents[2] / "gpu-bundle"
PYTHON, PLATFORM = "3.12", "linux-x86_64"
PACKAGES = (
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
    "typing-extensions",  # torch brings it too, but pydantic needs a recent release
    *("nibabel", "platformdirs", "ftfy", "wcwidth"),
)
"""What the check imports beyond torch and the usual machine-learning packages."""


def download_wheels(folder: Path) -> None:
    """Takes the versions that are installed here, since the tests have run with those."""
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_17", "_2_28")]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={PYTHON}"]
    pins = [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    pip = [sys.executable, "-m", "pip", "download", f"--dest={folder}"]
    subprocess.run([*pip, *options, *platforms, *pins], check=True)


def unpack_wheels(folder: Path) -> bool:
    """Returns whether there is a bundle for this interpreter. Its wheels need no installer."""
    if not (wheels := sorted(BUNDLE.glob("wheels/*.whl"))):
        return False
    if (sysconfig.get_python_version(), sysconfig.get_platform()) != (PYTHON, PLATFORM):
        print(f"The bundle's wheels are for Python {PYTHON} on {PLATFORM}, so they are not used.")
        return False
    for wheel in wheels:
        with ZipFile(wheel) as archive:
            archive.extractall(folder)
    return True
