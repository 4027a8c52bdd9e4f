site_name: Elastrain
use_directory_urls: false
theme:
  name: material
  font: false  # so that the site loads nothing from another host
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
plugins: [search]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - concepts.md
  - If you train:
      - train/first-job.md
      - train/jobs.md
      - train/pytorch.md
      - train/keras.md
      - train/input.md
      - train/share-a-gpu.md
      - train/containers.md
      - train/freeze.md
      - train/interactive.md
      - train/results.md
      - train/sweeps.md
      - train/pipelines.md
      - train/dashboard.md
      - train/plan.md
      - train/migrate.md
  - If you run the cluster:
      - cluster/start.md
      - cluster/manage.md
      - cluster/containers.md
      - cluster/deploy.md
      - cluster/back-up.md
      - cluster/monitor.md
      - cluster/security.md
      - cluster/leases.md
  - Reference:
      - reference/job-file.md
      - reference/commands.md
      - reference/python.md
      - reference/api.md
      - reference/clients.md
      - reference/planner-files.md
      - reference/limits.md
      - reference/formats.md
  - Design:
      - design/architecture.md
      - design/training.md
      - design/scheduling.md
      - design/planner.md
  - figures.md
