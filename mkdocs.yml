site_name: gradtx
site_description: Pure gradient transformations for PyTorch, in the style of optax
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocs-jupyter: {include: ["*.ipynb"], custom_mathjax_url: ""}
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            # A named tuple's fields are in no signature that can be read from its source.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - index.md
  - Learn:
      - tutorial.md
      - recipes.md
      - glossary.md
      - Notebooks:
          - notebooks/1_tour.ipynb
          - notebooks/2_why_was_my_step_skipped.ipynb
          - notebooks/3_five_faults.ipynb
          - notebooks/4_func_and_compile.ipynb
          - notebooks/5_maml.ipynb
          - notebooks/6_physics.ipynb
          - notebooks/7_race.ipynb
  - Coming from:
      - torch.md
      - optax.md
  - Guides:
      - chain.md
      - optimizer.md
      - matrices.md
      - precision.md
      - backward.md
      - storage.md
      - ties.md
      - ranks.md
      - compiling.md
      - transforms.md
      - checkpoints.md
  - API:
      - api/protocol.md
      - api/modules.md
      - api/guards.md
      - api/clipping.md
      - api/weights.md
      - api/transforms.md
      - api/optimizers.md
      - api/wrappers.md
      - api/schedules.md
      - api/contrib.md
      - api/trees.md
      - api/reporting.md
      - api/checkpoints.md
      - api/rules.md
  - Inside:
      - benchmarks.md
      - architecture.md
      - changelog.md
