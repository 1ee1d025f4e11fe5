site_name: nhlora-hf
site_dir: build/docs
strict: true
use_directory_urls: false  # so that the pages open from disk
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn, unrecognized_links: warn}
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
