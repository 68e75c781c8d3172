site_name: gsl-kernels
site_description: Fused, exact, differentiable top-k kernels for graph structure learning in PyTorch
strict: true
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn, absolute_links: warn }

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., python]
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "^__(add|matmul|mul)__$", "!^(extra_repr|reset_parameters)$"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - install.md
  - tutorial.md
  - Guides:
      - ops.md
      - graphs.md
      - large-graphs.md
      - recipes.md
      - integrations.md
      - own-data.md
      - models.md
      - dgsln.md
      - idgl.md
      - gpu.md
      - distributed.md
  - API reference:
      - reference/ops.md
      - reference/graphs.md
      - reference/integrations.md
      - reference/models.md
      - reference/training.md
  - Benchmarks:
      - benchmarks/ops.md
      - benchmarks/graphs.md
      - benchmarks/large-graphs.md
      - benchmarks/points.md
      - benchmarks/integrations.md
      - benchmarks/models.md
      - benchmarks/reproduction.md
  - architecture.md
