"""The manual's examples run, page by page, and its links lead somewhere."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

from gsl_models.cli import main as gslk
from models.samples import stand_ins
from own_data.samples import write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELL = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


def commands(page):
    lines = "".join(SHELL.findall(page.read_text("utf-8"))).replace("&&", "\n").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    text, names = page.read_text("utf-8"), {"__name__": "__example__"}
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # for the traceback
        exec(compile(lines_above + example[1], page, "exec"), names)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=name)
def test_commands_run(page, tmp_path, monkeypatch):
    """On made-up data, for two epochs. `.ci/run` covers pip, `tests/distributed` covers torchrun,
    and the timing scripts need only be there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "bench")
    stand_ins(monkeypatch)
    rows = [[f"{i:04}", i % 3 + i / 100, i % 7, "abc"[i % 3] * (i < 30)] for i in range(90)]
    for file in ("table.csv", "wines.csv", "new-wines.csv"):
        write(tmp_path / file, [["sample", "acid", "sugar", "kind"], *rows])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    for program, *words in commands(page):
        assert all((ROOT / word).exists() for word in words if word.endswith(".py"))
        if program == "gslk":
            assert gslk(words + ["--epochs", "2"] * (words[0] in ("train", "fit"))) == 0, words
        elif words[:1] == ["bench/reproduce.py"]:
            reproduce = import_module("reproduce")
            monkeypatch.setattr(reproduce, "PAGE", Path(shutil.copy(page, "page.md")))
            results = shutil.copytree(reproduce.RESULTS, "results", dirs_exist_ok=True)
            reproduce.main([*words[1:], "--show", "--results", results])


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
