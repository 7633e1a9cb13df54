site_name: difftest
site_description: Differential testing for attention kernels
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: /site/
not_in_nav: /repository/
watch: [README.md, difftest]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-tos:
      - Test a DeepSeek-V4 kernel: deepseek-v4.md
      - Run Blackwell on Hopper: emulation.md
      - Debug a failure: debugging.md
      - Read a report: report.md
      - Gate a change: gate.md
      - Use FmhaKernel: fmha.md
  - Reference:
      - Running: running.md
      - Adapters: adapters.md
      - Features: features.md
      - Suites: suites.md
      - The pass rule: oracle.md
      - Causes of failure: causes.md
      - Known failures: ledger.md
      - Libraries: libraries.md
      - Bugs found: findings.md
      - Audit: audit.md
      - Speed: speed.md
      - Stored formats: formats.md
      - Commands: cli.md
      - Python API: api.md
      - Glossary: glossary.md
  - Development: development.md

theme:
  name: material
  font: false # The site fetches nothing from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Anchors are GitHub's, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

hooks:
  - docs/site/repository_files.py
  - docs/site/reference.py
