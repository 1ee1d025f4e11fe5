site_name: nhlora-hf
site_dir: build/docs
strict: true
use_directory_urls: false  # so that the pages open from disk
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
nav:
  - Home: index.md
  - Tutorial: own-images.md
  - The studio: studio.md
  - Use a classifier:
      - several-labels.md
      - good-samples.md
      - corrections.md
      - data.md
      - images.md
      - review.md
      - release.md
      - combine.md
      - hub.md
      - serving.md
      - precision.md
  - Train:
      - configuration.md
      - trainer.md
      - accelerate-loop.md
      - several-gpus.md
      - crashes.md
      - backbones.md
  - Compare methods:
      - baselines.md
      - representation.md
      - experiments.md
  - Method and results:
      - method.md
      - results.md
      - performance.md
  - Reference:
      - reference.md
      - file-format.md
      - architecture.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and never import torch
            docstring_section_style: table
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            show_root_heading: true
            show_source: false
