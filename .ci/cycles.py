"""Fails on a cycle among the modules, counting imports inside functions and for type checkers."""

from graphlib import TopologicalSorter

import grimp

imports = grimp.build_graph("gsl_kernels", "gsl_models", cache_dir=None)
edges = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
TopologicalSorter(edges).prepare()
print(f"No import cycle among {len(edges)} modules")
