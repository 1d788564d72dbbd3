"""Runs a method's parity tests, against the published implementation's outputs, on the device."""

import os
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpu_check.jobs import Context, Job
from gpu_check.results import Result, require

TESTS = Path(__file__).resolve().parents[2] / "tests"


def check(context: Context, method: str, result: Result) -> None:
    report = context.scratch / f"{method}.xml"
    marks = "on_device" if context.on_gpu else "not slow and on_device"
    words = [str(TESTS / f"test_{method}_parity.py"), "-q", "--tb=short", "-m", marks]
    words += [f"--device={context.hardware.device}", f"--junitxml={report}"]
    words += [f"--basetemp={context.scratch / method}", "-p", "no:cacheprovider"]
    job = Job(context, result.name, partial(_pytest, words))
    status = job.result()
    cases = [*ElementTree.parse(report).iter("testcase")] if report.exists() else []
    # A test that failed or was skipped has a child element.
    not_passed = [case.attrib["name"] for case in cases if len(case)]
    result.metrics["tests_passed"] = len(cases) - len(not_passed)
    require(not not_passed, f"these did not pass: {', '.join(not_passed)}")
    require(status == 0, f"pytest exited with {status}: {job.last_line()}")


def _pytest(words: list[str]) -> int:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else the machine has installed
    return int(pytest.main(words))
