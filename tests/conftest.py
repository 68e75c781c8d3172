import gpu.interpreter  # noqa: F401  (it must run before anything imports Triton)
