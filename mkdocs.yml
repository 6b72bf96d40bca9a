site_name: gramkernels
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., python]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false }
nav:
  - Guide:
      - index.md
      - guide/tracing.md
      - guide/documents.md
      - guide/questions.md
      - guide/scale.md
      - guide/prediction.md
      - guide/embedding.md
      - guide/training.md
  - Reference:
      - reference/gramtorch.md
      - reference/gramkernels.md
      - reference/command.md
      - reference/preconditioners.md
      - reference/routes.md
      - reference/formats.md
      - reference/architecture.md
      - glossary.md
  - Studies:
      - studies/tracing.md
      - studies/job.md
      - studies/ops.md
      - studies/gpu.md
      - studies/scale.md
      - studies/index-and-selection.md
      - studies/prediction.md
      - studies/embedding.md
      - studies/riemannion.md
      - studies/effective-ridge.md
      - studies/anchoring.md
