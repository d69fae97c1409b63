"""The Python of the manual runs as it stands, with the models that it names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
pytestmark = pytest.mark.full


def printed_by(page, folder):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    script = folder / "page.py"
    script.write_text("\n".join(blocks))
    return subprocess.check_output([sys.executable, script], cwd=folder, text=True)


def test_the_guide_for_pytorch(gpu, tmp_path):
    printed = printed_by("pytorch.md", tmp_path)
    assert float(re.search(r"accuracy (\S+)", printed)[1]) >= 0.95
    assert float(re.search(r"difference (\S+)", printed)[1]) < 1e-3
    losses = [float(it) for it in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 3 and losses[-1] < losses[0] - 0.5
    assert 0 < int(re.search(r"(\d+) MiB", printed)[1]) <= 256
    assert (tmp_path / "tuned" / "model.safetensors").is_file()


def test_the_page_of_the_package(gpu, tmp_path):
    printed = printed_by("python.md", tmp_path)
    assert "3.00" in printed and "Paris" in printed and "(2, 384)" in printed
