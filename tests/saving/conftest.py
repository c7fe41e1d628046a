import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the files of every format, as `format_1/` and so on."""
    folder = tmp_path_factory.mktemp("released")
    for source in Path(__file__).parent.glob("format_*"):
        if source.is_dir():
            shutil.copytree(source, folder / source.name)
        else:
            shutil.unpack_archive(source, folder)
    return folder
