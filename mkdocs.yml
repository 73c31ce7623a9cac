site_name: asyncrl
site_description: Asynchronous reinforcement learning on CPUs
use_directory_urls: false # So that site/index.html opens without a server.
strict: true
hooks: [scripts/manual.py]
watch: [asyncrl, README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Home: index.md
  - tutorial.md
  - Train:
      - command.md
      - learner.md
      - studies.md
      - reports.md
      - export.md
      - training.md
      - callbacks.md
      - faults.md
      - cluster.md
  - Choose an agent:
      - agents.md
      - dqn.md
      - hard-tasks.md
      - multiagent.md
      - from-pfrl.md
  - Prepare an env:
      - your-own.md
      - envs.md
      - wrappers.md
      - atari.md
  - Reference: # scripts/manual.py adds the generated pages.
      - reference.md
      - formats.md
  - Project:
      - results.md
      - CHANGELOG.md
      - architecture.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # It would come from the web; Pygments colours the code instead.
  collapse_navigation: true
  navigation_depth: 2
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - attr_list
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/manual.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
