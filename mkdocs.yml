# The manual as a site, which Zensical builds from this MkDocs configuration.
site_name: medloom
exclude_docs: "*.py"
theme:
  font: false # or each reader's browser would call Google
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: ["!^_"]
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Home: index.md
  - Tutorials:
      - Segment an organ from a few labelled scans: tutorials/few-labels.md
      - Classify images from a foundation model: tutorials/classify.md
      - Classify zero-shot from reports: tutorials/zero-shot.md
      - Get masks from text: tutorials/text-prompts.md
      - Coming from nnU-Net: tutorials/nnunet.md
      - Train on a cluster: tutorials/cluster.md
  - Data:
      - data.md
      - patterns.md
      - formats.md
      - dicom.md
      - duplicates.md
      - leaks.md
  - Training:
      - training.md
      - segment.md
      - planning.md
      - few-labels.md
      - classify.md
      - regress.md
      - encoders.md
      - clusters.md
      - gpu-check.md
      - reliability.md
  - Methods:
      - byol.md
      - hyspark.md
      - ace-lora.md
      - sat.md
  - Results:
      - evaluation.md
      - statistics.md
      - compare.md
      - experiments.md
      - outputs.md
      - export.md
      - performance.md
  - Reference:
      - install.md
      - settings.md
      - python.md
      - api.md
      - extending.md
      - architecture.md
      - design-notes.md
