site_name: dyt
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from a folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - when.md
  - installing.md
  - tutorial.md
  - Guides:
      - guides/train-from-scratch.md
      - guides/adopt.md
      - guides/convert-a-trained-model.md
      - guides/convert-an-onnx-file.md
      - guides/carry-the-scale.md
      - guides/your-data.md
      - guides/read-the-verdict.md
      - guides/probe-the-norms.md
      - guides/save-and-load.md
      - guides/fine-tune.md
      - guides/export-to-onnx.md
      - guides/run-in-int8.md
      - guides/run-on-a-gpu.md
      - guides/use-from-cpp.md
      - guides/use-in-your-engine.md
  - Reference:
      - reference/python.md
      - reference/command-line.md
      - reference/layer.md
      - reference/recipes.md
      - reference/converter.md
      - reference/stored-formats.md
      - reference/architecture.md
  - Measurements:
      - measurements/conversion.md
      - measurements/training.md
      - measurements/speed.md
      - measurements/gpu.md
      - measurements/int8.md
      - measurements/engines.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

hooks: [tools/site_hook.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            members_order: [__all__, source]
            merge_init_into_class: true
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
