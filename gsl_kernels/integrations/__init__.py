"""Drop-ins for torch, PyG and transformers. Only `pyg` and `transformers` import their host."""
