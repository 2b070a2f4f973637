site_name: vidsift
site_description: Video question answering and moment retrieval from noisy labels, in JAX
site_dir: build/docs
strict: true
use_directory_urls: false # So that the pages also open from the file system.
exclude_docs: _hooks/
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false # It would load from a CDN.
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks:
  - docs/_hooks/equations.py
  - docs/_hooks/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - install.md
  - quickstart.md
  - architecture.md
  - Guides:
      - guides/data.md
      - guides/features.md
      - guides/video.md
      - guides/descriptions.md
      - guides/labelling.md
      - guides/training.md
      - guides/tracking.md
      - guides/sharing.md
      - guides/qa.md
      - guides/highlights.md
      - guides/search.md
      - guides/review.md
      - guides/app.md
      - guides/benchmarks.md
      - guides/sweeps.md
      - guides/scoring.md
      - guides/reports.md
      - guides/scaling.md
      - guides/notebooks.md
      - guides/extending.md
      - guides/recipes.md
  - Methods:
      - methods/moment-models.md
      - methods/moment-noise.md
      - methods/long-videos.md
      - methods/search.md
      - methods/qa-models.md
      - methods/qa-noise.md
      - methods/shared-noise.md
      - methods/label-generation.md
  - Results:
      - results/index.md
      - results/moments.md
      - results/search.md
      - results/qa.md
      - results/speed.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/formats.md
      - reference/metrics.md
      - reference/glossary.md
  - Python API:
      - reference/api/index.md
      - reference/api/inference.md
      - reference/api/experiments.md
      - reference/api/data.md
      - reference/api/extending.md
      - reference/api/functions.md
