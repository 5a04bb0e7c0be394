site_name: jaxgkm
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            merge_init_into_class: true
            show_if_no_docstring: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Guides:
      - analysis.md
      - simulation.md
      - scaling.md
      - influence.md
      - methods.md
      - plots.md
      - sklearn.md
      - from_r.md
      - jax.md
  - Topics:
      - fitting.md
      - data.md
      - tclust.md
      - selection.md
      - discriminant.md
      - inference.md
      - space.md
      - efficiency.md
      - breakdown.md
  - Background:
      - mathematics.md
      - paper.md
      - slides.md
      - benchmarks.md
      - design.md
  - api.md
