"""The API reference covers every public name, and each has an example that runs."""

import doctest
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = "".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/reference/*.md")))
NAMES = re.findall(r"^::: (\S+)", PAGES, re.MULTILINE)
PUBLIC = ["gsl_kernels", "gsl_kernels.scores", "gsl_kernels.distributed", "gsl_models"]
WITH_EXAMPLES = [
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    for root, package in ((ROOT, "gsl_kernels"), (ROOT / "python", "gsl_models"))
    for path in sorted((root / package).rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_is_in_the_reference(package):
    module = import_module(package)
    public = {f"{package}.{name}" for name in module.__all__ if callable(getattr(module, name))}
    assert public - set(NAMES) == set()


@pytest.mark.parametrize("name", NAMES)
def test_each_entry_has_an_example(name):
    module, attribute = name.rsplit(".", 1)
    assert ">>> " in getattr(pkgutil.resolve_name(module), attribute).__doc__


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed
