"""Converts PET to standardised uptake values by body weight, by QIBA's vendor-neutral method.

SUV is the activity concentration, times the body weight, over the injected dose. The dose is
decayed to the time that the pixels refer to (C.8.9.1.1.5).
"""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from medloom.io.formats.dicom.files import private_text, raw_text

SUV = "SUV"
MAX_HALF_LIVES = 10
"""No scan is taken this long after the injection, so such times are wrong."""
_HOUR_S, _DAY_S = 3600, 86400
_NO_DATE = "19000102"
_PHILIPS = 0x7053, "Philips PET Private Group"
_KEYWORDS = (
    *("Units", "SUVType", "CorrectedImage", "DecayCorrection", "PatientWeight", "Manufacturer"),
    *("SeriesDate", "SeriesTime", "AcquisitionDate", "AcquisitionTime"),
    *("FrameReferenceTime", "ActualFrameDuration"),
)
_DRUG_KEYWORDS = (
    *("RadionuclideTotalDose", "RadionuclideHalfLife"),
    *("RadiopharmaceuticalStartTime", "RadiopharmaceuticalStartDateTime"),
)

Attributes = dict[str, str]


class NoSuv(Exception):
    """Its text says why the header does not allow the conversion."""


def pet_attributes(dataset: Any) -> Attributes:
    image = {keyword: raw_text(dataset, keyword) for keyword in _KEYWORDS}
    if image["Units"] == "CNTS":
        image["SUVScaleFactor"] = private_text(dataset, *_PHILIPS, 0x00)
        image["ActivityConcentrationScaleFactor"] = private_text(dataset, *_PHILIPS, 0x09)
    if image["Units"] in ("CNTS", "BQML"):
        image["ScanDateTime"] = private_text(dataset, 0x0009, "GEMS_PETD_01", 0x0D)
        drugs = dataset.get("RadiopharmaceuticalInformationSequence")
        image |= {key: raw_text(drugs[0], key) if drugs else "" for key in _DRUG_KEYWORDS}
    return image


def units_of(image: Attributes) -> str:
    if image["Units"] != "GML":
        return image["Units"] or "unknown units"
    return SUV if image["SUVType"] in ("", "BW") else f"{SUV} ({image['SUVType']})"


def suv_factors(images: Sequence[Attributes]) -> list[float]:
    """Returns the factor from each image's rescaled values to SUV, or raises `NoSuv`."""
    first_acquired = min(filter(None, map(_acquired, images)), default=None)
    return [_factor(image, first_acquired) for image in images]


def _factor(image: Attributes, first_acquired: datetime | None) -> float:
    units, to_bq_ml = units_of(image), 1.0
    if units == SUV:
        return 1
    if units == "CNTS" and (factor := _number(image, "SUVScaleFactor")):
        return factor
    if units == "CNTS":
        if not (to_bq_ml := _number(image, "ActivityConcentrationScaleFactor")):
            raise NoSuv("it has no scale factor for its counts")
    elif units != "BQML":
        raise NoSuv("only BQML and Philips' counts can be converted")
    if image["CorrectedImage"] and "ATTN" not in image["CorrectedImage"]:
        raise NoSuv("it is not corrected for attenuation")
    weight, dose = _required(image, "PatientWeight"), _required(image, "RadionuclideTotalDose")
    # Some exports give grams and megabecquerels, which no patient or dose could be confused with.
    weight_g, dose_bq = weight * (1 if weight > 1000 else 1000), dose * (1e6 if dose < 1e4 else 1)
    if image["DecayCorrection"] != "ADMIN":
        half_life_s = _required(image, "RadionuclideHalfLife")
        reference = _reference_time(image, first_acquired, half_life_s)
        dose_bq *= 2 ** (-_seconds_since_injection(image, reference, half_life_s) / half_life_s)
    return to_bq_ml * weight_g / dose_bq


def _number(image: Attributes, keyword: str) -> float:
    """Returns 0 for a value that is missing, or is not a positive number."""
    try:
        value = float(image[keyword])
    except ValueError:
        return 0
    return value if 0 < value < math.inf else 0


def _required(image: Attributes, keyword: str) -> float:
    if not (value := _number(image, keyword)):
        raise NoSuv(f"it has no {keyword}")
    return value


@lru_cache(maxsize=256)
def _moment(date: str, time: str) -> datetime | None:
    from pydicom.valuerep import DT

    try:
        moment = DT((date or _NO_DATE) + time.replace(":", "")) if time else None
    except ValueError:
        return None
    return moment and datetime.combine(moment.date(), moment.time())


def _acquired(image: Attributes) -> datetime | None:
    date, series = image["AcquisitionDate"], _moment(image["SeriesDate"], image["SeriesTime"])
    acquired = _moment(date or image["SeriesDate"], image["AcquisitionTime"])
    if acquired and series and not (date and image["SeriesDate"]):
        return acquired + timedelta(round((series - acquired) / timedelta(1)))  # past midnight
    return acquired


def _reference_time(image: Attributes, first: datetime | None, half_life_s: float) -> datetime:
    """Returns the time at which the pixels' activity was present."""
    correction, acquired = image["DecayCorrection"], _acquired(image)
    # A frame's mean count rate is reached slightly before its middle.
    rate, duration_s = math.log(2) / half_life_s, _number(image, "ActualFrameDuration") / 1000
    decay = rate * duration_s
    to_mean_s = math.log(decay / -math.expm1(-decay)) / rate if decay else 0
    if correction == "NONE" and acquired:
        return acquired + timedelta(seconds=to_mean_s)
    if correction not in ("START", "NONE"):
        raise NoSuv("it has no valid DecayCorrection")
    series = _moment(image["SeriesDate"], image["SeriesTime"])
    if correction == "START" and series and (first is None or series <= first):
        return series
    if not (acquired and first):
        raise NoSuv("it has no AcquisitionTime")
    # Post-processing has overwritten the series' time, which was the start of the scan.
    if start := _moment(image["ScanDateTime"][:8], image["ScanDateTime"][8:]):
        return start
    if duration_s and (since_start_s := _number(image, "FrameReferenceTime") / 1000):
        is_ge = image["Manufacturer"].upper().startswith("GE")  # it counts to the frame's start
        return acquired + timedelta(seconds=to_mean_s * (not is_ge) - since_start_s)
    return first


def _seconds_since_injection(image: Attributes, reference: datetime, half_life_s: float) -> float:
    """The result is negative for a dynamic scan that starts just before the injection."""
    stated, longest_s = image["RadiopharmaceuticalStartDateTime"], MAX_HALF_LIVES * half_life_s
    dated = _moment(stated[:8], stated[8:])
    if dated and -_HOUR_S <= (seconds := (reference - dated).total_seconds()) <= longest_s:
        return seconds
    # Anonymisers shift some dates and not others, so the time of day decides, across midnight.
    if not (injected := _moment("", image["RadiopharmaceuticalStartTime"]) or dated):
        raise NoSuv("it has no RadiopharmaceuticalStartTime")
    if longest_s > _DAY_S:
        raise NoSuv("its radionuclide lasts for days, and the date of the injection is not known")
    seconds = ((reference - injected).total_seconds() + _HOUR_S) % _DAY_S - _HOUR_S
    if abs(seconds) > longest_s:
        raise NoSuv("the times of its injection and its scan do not fit together")
    return seconds
