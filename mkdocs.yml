site_name: trainprobe
site_dir: build/site
use_directory_urls: false  # so that the site also opens from its files
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/links]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Find a fault:
      - My loss is NaN: nan.md
      - It does not learn: not_learning.md
      - It hangs or crashed: endings.md
      - It is slow: slow.md
      - The NPU differs: compare.md
      - Fine-tuning and RL: language_models.md
      - Check a script before launch: check.md
      - Audit a step: audit.md
      - Explain or skip a bad step: bad_steps.md
      - Look deeper: deep.md
  - Record:
      - 'Attach, log and resume': guide.md
      - Trainers and other loops: recipes.md
      - Data and loss: data.md
      - Several ranks: distributed.md
      - GPUs and NPUs: devices.md
      - Move from msprobe: msprobe.md
      - 'Your own monitor, exporter or rule': extending.md
  - Look at runs:
      - The report: report.md
      - Many runs: sweeps.md
      - 'Terminal, notebook and export': analysis.md
      - SQL queries: queries.md
      - 'Chat, W&B and MLflow': telling.md
      - Coding agents: agents.md
  - Reference:
      - Commands: commands.md
      - Settings: settings.md
      - Python API: api.md
      - Rules: rules.md
      - Tables: tables.md
      - File format: format.md
      - Hardware and versions: compatibility.md
      - Performance: performance.md
  - Design:
      - Architecture: architecture.md
      - When recording fails: failures.md
      - Hooks and patches: patches.md
