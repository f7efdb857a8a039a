site_name: guardmw
strict: true
use_directory_urls: false  # so that the built site opens from disk
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Quick start: quickstart.md
  - Tasks:
      - agents.md
      - transport.md
      - recovery.md
      - deploying.md
      - testing.md
      - examples/README.md
  - Reference:
      - settings.md
      - commands.md
      - logs.md
      - formats.md
      - dialects.md
      - replies.md
  - The project:
      - promises.md
      - measurements.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
