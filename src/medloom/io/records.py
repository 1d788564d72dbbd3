"""The record of the cases that a model has learnt from, and the secrets that it leaves out.

A record may be shared. Its patients are HMAC tokens, because a plain or salted hash of a record
number can be found by trying every number. The keys stay with the user and in the run folder.
"""

import base64
import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict

from medloom.io.files import absolute, replacing

KEY_BYTES = 32


class SourceRecord(BaseModel):
    """The cases of one source. Both lists are sorted, so no scan is tied to its patient."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    scans: tuple[str, ...]
    """The checksums of the scans."""
    patients: tuple[str, ...] | None = None
    """A token for each declared patient id. It is None if the patients were not recorded."""
    key: str | None = None
    """The checksum of the tokens' key."""
    has_local_ids: bool = False
    """Whether the same id meant another patient in the other sources."""


class CaseRecord(BaseModel):
    """A set of cases, by which they can be recognised later: see `data.leaks`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    sources: tuple[SourceRecord, ...] = ()

    @property
    def scans(self) -> frozenset[str]:
        return frozenset(scan for source in self.sources for scan in source.scans)

    def __or__(self, other: "CaseRecord") -> "CaseRecord":
        return CaseRecord(sources=(*dict.fromkeys(self.sources + other.sources),))


def token(key: bytes, patient_id: str) -> str:
    return hmac.digest(key, patient_id.encode(errors="surrogatepass"), "sha256").hex()[:20]


def user_key(create: bool) -> bytes:
    """Returns the user's secret key or, if there is none and none is saved, a temporary one."""
    path = absolute(os.environ.get("MEDLOOM_KEY_FILE") or user_data_path("medloom") / "patient-key")
    with suppress(OSError):
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=path.parent, buffering=0) as draft:  # its mode is 600
                draft.write(secrets.token_hex(KEY_BYTES).encode())
                os.fsync(draft.fileno())
                # Unlike a rename, a link fails if another process has made the key meanwhile.
                path.hardlink_to(draft.name)
    with suppress(OSError, ValueError):
        if len(key := bytes.fromhex(path.read_text())) == KEY_BYTES:
            return key
    return secrets.token_bytes(KEY_BYTES)


@dataclass
class PrivateRecord:
    """What records must not hold, but a check for leaks can use."""

    user_key: bytes = field(repr=False)
    keys: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The keys of sources, by their checksum."""
    first_scans: dict[str, list[str]] = field(default_factory=dict)
    """For each source's path, the first scan of each record that was made of it."""
    signatures: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The signature of each scan, by its checksum."""

    def record_source(
        self, scans: Iterable[str], patient_ids: Collection[str], has_local_ids: bool = False
    ) -> SourceRecord:
        scans = tuple(sorted({*scans}))
        key = self._derived_key(scans)
        self.keys[_checksum(key)] = key
        return SourceRecord(
            scans=scans,
            patients=tuple(sorted({token(key, patient) for patient in patient_ids})),
            key=_checksum(key) if patient_ids else None,
            has_local_ids=has_local_ids,
        )

    def key_of(self, source: SourceRecord) -> bytes | None:
        """Returns the key of the source's tokens, if it is this user's or a run has kept it."""
        key = self.keys.get(source.key or "") or self._derived_key(source.scans)
        return key if _checksum(key) == source.key else None

    def _derived_key(self, scans: Iterable[str]) -> bytes:
        # Whoever is given a run folder must not get the key to the user's other models.
        return hmac.digest(self.user_key, " ".join(scans).encode(), "sha256")

    def write_keys(self, path: Path, record: CaseRecord) -> None:
        keys = {source.key: key.hex() for source in record.sources if (key := self.key_of(source))}
        with replacing(path) as partial:
            partial.touch(mode=0o600)
            partial.write_text(json.dumps({"keys": keys, "first_scans": self.first_scans}))

    def read_keys(self, path: Path) -> None:
        """A missing or damaged file adds nothing. The check then says what it could not do."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            content = json.loads(path.read_bytes())
            self.keys |= {name: bytes.fromhex(key) for name, key in content["keys"].items()}
            for source, scans in content["first_scans"].items():
                self.add_path(source, *scans)

    def add_path(self, source: str, *first_scans: str) -> None:
        self.first_scans[source] = sorted({*self.first_scans.get(source, ()), *first_scans})

    def write_signatures(self, path: Path, scans: Iterable[str]) -> None:
        with replacing(path) as partial, partial.open("w") as file:
            for scan in sorted(scans):
                file.write(f"{scan} {base64.b64encode(self.signatures[scan]).decode()}\n")

    def read_signatures(self, path: Path) -> None:
        with suppress(OSError, ValueError), path.open() as lines:
            for scan, _, signature in (line.partition(" ") for line in lines):
                self.signatures[scan] = base64.b64decode(signature)


def _checksum(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:20]
