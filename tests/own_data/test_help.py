"""`--help` is quick, and what it lists is what the registries hold."""

import ast
import re
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest

import gsl_models as gm
from gsl_models.cli import main, names
from gsl_models.cli.parser import COMMANDS, make_parser
from gsl_models.data import DATASETS
from gsl_models.data.registry import OTHERS
from gsl_models.models import MODELS

ASK_FOR_HELP = """
import contextlib, sys
from gsl_models.cli import main
for words in [[], *([name] for name in sys.argv[1:])]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
print(*sys.modules, file=sys.stderr)
"""


def test_help_imports_no_large_library():
    command = [sys.executable, "-c", ASK_FOR_HELP, *COMMANDS]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout.count("usage: gslk") == len(COMMANDS) + 1
    assert not {"torch", "numpy", "pandas", "sklearn"} & set(run.stderr.split())


def test_the_listed_names_are_those_of_the_registries():
    """If it fails, bring cli/names.py up to date."""
    listed = {
        model: {*names.COMMON_SETTINGS.split(), *keys.split()}
        for family, keys in names.SETTINGS.items()
        for model in family.split()
    }
    assert listed == {n: {f.name for f in fields(spec.settings)} for n, spec in MODELS.items()}
    assert set(names.NODE_MODELS.split()) == {n for n, s in MODELS.items() if "node" in s.levels}
    assert set(names.DATASETS.split()) == DATASETS.keys() - {OTHERS}
    default = signature(gm.fit_table).parameters["model"].default
    assert make_parser().parse_args(["fit", "t", "--label=y"]).model == default


@pytest.mark.parametrize(("command", "model"), [("fit", "topk"), ("train", "hgp-sl")])
def test_help_lists_the_keys_of_set(command, model, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    printed = set(re.findall(r"\w+", capsys.readouterr().out.partition("keys of --set")[2]))
    assert {field.name for field in fields(MODELS[model].settings)} <= printed


def test_lazy_names_are_what_a_type_checker_sees():
    checked = next(
        node for node in ast.parse(Path(gm.__file__).read_text()).body if isinstance(node, ast.If)
    )
    seen = {
        alias.name: getattr(import_module(f"gsl_models.{line.module or ''}".strip(".")), alias.name)
        for line in checked.body
        for alias in line.names
    }
    assert seen == {name: getattr(gm, name) for name in gm.__all__}
    assert not hasattr(gm, "absent")
