site_name: Covey
strict: true
exclude_docs: |
  /references/
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: [index.md, first-fleet.md, glossary.md]
  - Worked jobs: [activity.md, vibration.md, images.md, forecasts.md, alarms.md]
  - Data and models: [logs.md, tasks.md, models.md, strategies.md, simulating.md]
  - Your stack: [python.md, small-targets.md, integrations.md]
  - Running a fleet:
      [deploy.md, operating.md, releases.md, serving.md, traffic.md, scaling.md, security.md, privacy.md]
  - Reference:
      [commands.md, job-file.md, zoo.md, python-reference.md, api.md, metrics.md, wire.md]
  - The project: [results.md, architecture.md, contributing.md]
