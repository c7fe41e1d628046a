"""Run the Python blocks of each page in order. A block fenced as ``py`` is an illustration, and is only compiled."""

import re
from pathlib import Path

import pytest

import sb3_extra
from sb3_extra.saving.known import CLASS_NAMES

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in CLASS_NAMES:
        monkeypatch.setattr(getattr(sb3_extra, name), "default_timesteps", 600)
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "dummy")
    namespace = {"__name__": "__main__"}
    for fence, source in BLOCK.findall(page.read_text()):
        code = compile(source, page.name, "exec")
        if fence == "python":
            exec(code, namespace)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: sb3_extra\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(sb3_extra.__all__)
