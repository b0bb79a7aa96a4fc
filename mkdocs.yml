site_name: fedspan
hooks: [docs/site_hooks.py]
use_directory_urls: false
exclude_docs: |
  site_hooks.py
  __pycache__/
not_in_nav: |
  benchmarks/
  examples/
  licence.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # No page fetches anything from another host.
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            extensions: [docs/site_hooks.py]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - install.md
      - Tutorial: tutorial.md
      - r.md
      - choosing.md
      - glossary.md
  - A study: [studies.md, deployment.md, amending.md, publishing.md]
  - For a data steward: [privacy.md]
  - Data: [files.md, codebook.md, describe.md]
  - Inference: [glm.md, cox.md, mixed.md, regression.md, effects.md, imputation.md, formulas.md]
  - Prediction and structure: [personalized.md, pca.md, completion.md]
  - Networks: [neural.md, pretrained.md, differential-privacy.md, train.md, datasets.md]
  - Extending it: [own-analysis.md, own-algorithm.md, own-method.md, convex.md, manifolds.md]
  - Reference:
      - commands.md
      - api.md
      - Classes and functions:
          - reference/fedspan.md
          - reference/fedspan.regression.md
          - reference/fedspan.algorithms.personal.md
          - reference/fedspan.algorithms.convex.md
          - reference/fedspan.algorithms.riemannian.md
          - reference/fedspan.neural.md
          - reference/fedspan.data.datasets.md
          - reference/fedspan.data.partition.md
          - reference/fedspan.experiments.train.md
      - runs.md
      - ray.md
  - Measurements:
      - evidence.md
      - papers.md
  - The project: [changelog.md, architecture.md, contributing.md, security.md]
