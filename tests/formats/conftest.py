import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def released_cases(tmp_path_factory):
    """The events of some broken arms as release 0.1.0 recorded them, each with that release's `diagnosis.json`."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("recordings-1-cases.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return sorted(folder.iterdir())
