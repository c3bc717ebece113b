# mkdocs build --config-file .mkdocs.yml
site_name: lightning_gather
site_dir: build/site
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - index.md
  - Train and evaluate:
      - training.md
      - evaluation.md
      - callbacks.md
      - hosts.md
      - accelerators.md
      - sharded-models.md
  - Losses:
      - losses.md
      - large-batches.md
      - recipes.md
      - own-loss.md
      - testing.md
  - Metrics:
      - metrics.md
      - retrieval.md
      - late-interaction.md
  - Collectives:
      - gathering.md
      - migration.md
  - Look up:
      - reference.md
      - troubleshooting.md
      - performance.md
      - changelog.md
  - Contribute:
      - architecture.md
      - development.md
