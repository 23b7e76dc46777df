import json

import pytest
import torch

import compiler_testing
from compiler_testing._base.origin import Origin, origin


@pytest.mark.parametrize(
    "file, expected",
    [
        (compiler_testing.__file__, Origin.OURS),
        (torch.nn.__file__, Origin.TORCH),
        (json.__file__, Origin.STANDARD_LIBRARY),
        ("<frozen importlib._bootstrap>", Origin.STANDARD_LIBRARY),
        (pytest.__file__, Origin.INSTALLED),
        ("/usr/lib/python3/dist-packages/yaml/__init__.py", Origin.INSTALLED),
        ("/home/me/my-packages/model.py", Origin.USER),
        (__file__, Origin.USER),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_origin(file, expected):
    assert origin(file) is expected


def test_file_that_an_installer_has_recorded_in_any_folder(tmp_path):
    (tmp_path / "lib-1.dist-info").mkdir()
    (tmp_path / "lib-1.dist-info" / "RECORD").write_text("lib/core.py,sha256=x,1\n")
    assert origin(str(tmp_path / "lib" / "core.py")) is Origin.INSTALLED
    assert origin(str(tmp_path / "mine" / "core.py")) is Origin.USER
