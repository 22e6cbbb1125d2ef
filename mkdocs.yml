site_name: ranklaunch
use_directory_urls: false  # so that the site also opens from a folder
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - install.md
  - concepts.md
  - Guides:
      - guides/script.md
      - guides/trainers.md
      - guides/moving.md
      - guides/nodes.md
      - guides/ascend.md
      - guides/clusters.md
      - guides/weeks.md
      - troubleshooting.md
  - Reference:
      - reference/commands.md
      - reference/spec.md
      - reference/environment.md
      - reference/json.md
      - reference/api.md
      - reference/scripts.md
      - reference/metrics.md
      - reference/resuming.md
      - reference/checkpoints.md
      - reference/faults.md
      - reference/nodes.md
      - reference/ranktables.md
      - reference/submitting.md
      - reference/storage.md
      - reference/watching.md
      - reference/report.md
      - reference/daily.md
      - reference/run-folder.md
      - reference/limits.md
      - performance.md
  - Recipes:
      - recipes/index.md
      - recipes/digits.md
      - recipes/resnet50.md
      - recipes/midas.md
      - recipes/centerface.md
      - recipes/pix2pix.md
      - recipes/own.md
  - For contributors:
      - architecture.md
      - contributing.md
