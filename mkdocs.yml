# `make docs` builds the site. docs/_site/hooks.py adds the README and the reference to it.
site_name: gradkit
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from the disk
strict: true
exclude_docs: /_site/
hooks: [docs/_site/hooks.py]

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - FAQ: faq.md
  - Notebooks: notebooks.md
  - Backward rules:
      - rules.md
      - writing-ops.md
      - surrogates.md
      - analog.md
  - Loops:
      - recurrence.md
      - library-scans.md
      - while-loops.md
      - kernels.md
      - splitting.md
      - parallel.md
  - Sparse:
      - sparse.md
      - sparse-reference.md
      - sparse-solve.md
      - sparse-graphs.md
      - sparse-pruning.md
      - embeddings.md
      - sparse-libraries.md
      - sparse-files.md
      - sparse-ops.md
  - Outside JAX:
      - external.md
      - pytorch.md
      - engines.md
  - Training:
      - training.md
      - optimizers.md
      - layers.md
      - debugging.md
      - checkpoints.md
      - scaling.md
      - command.md
  - Background:
      - accelerators.md
      - performance.md
      - architecture.md

theme:
  name: readthedocs
  highlightjs: false  # it would come from another site, and Pygments does the job while building
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's way of naming anchors, so that one link works in the repository and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              returns_multiple_items: false  # "Returns:" holds one paragraph
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # one entry may describe several arguments
            extensions: [docs/_site/docstrings.py]
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true  # the hooks then report it by name
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
