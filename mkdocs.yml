site_name: jaxnorm
site_description: Normalization, softmax and dropout kernels for JAX

nav:
  - Overview: index.md
  - One line for any model: fuse.md
  - Reference: reference.md
  - Switching a model: layers.md
  - Several devices: multi_device.md
  - Export, checkpointing and debugging: export.md
  - Accuracy: accuracy.md
  - The dropout mask: dropout.md
  - Speed: speed.md
  - Building: building.md
  - Architecture: architecture.md

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            heading_level: 3
            line_length: 80
            members: false
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
