- id: compatfix-doctor
  name: compatfix doctor
  description: Fails if a change of versions brings a bug that stays unfixed, or an untested release.
  entry: compatfix doctor --baseline git:HEAD
  language: python
  files: (^|/)(requirements[^/]*\.txt|requirements/[^/]*\.txt|(uv|poetry|pdm|Pipfile|pixi)\.lock|pyproject\.toml|environment\.ya?ml)$
  require_serial: true
