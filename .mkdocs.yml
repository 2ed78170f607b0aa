site_name: jaxnorm
site_description: Fast, accurate normalization layers for JAX
use_directory_urls: false
theme:
  name: material
  font: false
  palette:
    primary: teal
  features: [content.code.copy, navigation.sections, toc.integrate]
extra_css: [assets/tables.css]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - contract.md
  - checking.md
  - layers.md
  - switching.md
  - state.md
  - moments.md
  - devices.md
  - porting.md
  - speed.md
  - Reference:
      - Functions: api/functions.md
      - Linen: api/linen.md
      - NNX: api/nnx.md
      - Equinox: api/equinox.md
      - Porting: api/porting.md
  - architecture.md
