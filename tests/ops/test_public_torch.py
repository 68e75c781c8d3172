"""The package works without its private torch calls, and has them in one file."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
INTERNALS = "gsl_kernels.primitives.torch_internals"


def test_the_ops_pass_their_tests_without_private_calls():
    chosen = "(gradients or lowering or vmap or forward_mode or chains or eager) and not (triton"
    chosen += " or screen or cuda or chunked or baseline or avx512)"
    script = f"""
import sys, pytest
sys.modules["{INTERNALS}"] = None  # so that importing it fails
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", "tests/ops", "-k", "{chosen}"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def private_torch_names(path):
    """Dotted names that start at an import from torch, and have a part that starts with `_`."""
    nodes, roots, names = list(ast.walk(ast.parse(path.read_text("utf-8")))), {"torch"}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            ours = [alias for alias in node.names if alias.name.split(".")[0] == "torch"]
            names += [alias.name for alias in ours]
            roots |= {alias.asname for alias in ours}
        elif isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "torch":
            names += [f"{node.module}.{alias.name}" for alias in node.names]
            roots |= {alias.asname or alias.name for alias in node.names}
    dotted = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    names += [name for name in dotted if name.split(".")[0] in roots and "(" not in name]
    return [name for name in names if "._" in name.replace(".__", ".")]


def test_private_calls_are_in_one_file():
    sources = [*ROOT.glob("gsl_kernels/**/*.py"), *ROOT.glob("python/**/*.py")]
    found = {path.name for path in sources if private_torch_names(path)}
    assert found == {"torch_internals.py"}
