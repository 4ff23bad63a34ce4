name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  environments:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        # Weekly, the unpinned newest releases: a probe that disagrees with its record means that a range must move.
        run: |
          if [ "$GITHUB_EVENT_NAME" = schedule ]; then
            names='["latest-suite", "latesttrl"]'
          else
            names=$(pipx run tox list --no-desc -d -qq | grep -E '^[a-z0-9-]+$' | jq -Rnc '[inputs]')
          fi
          echo "names=$names" >> "$GITHUB_OUTPUT"

  tox:
    needs: environments
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.environments.outputs.names) }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: bash .ci/run "$NAME"
        env:
          NAME: ${{ matrix.name }}

  # Upstream's own tests, stock and patched.
  upstream:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        stack: [newest, "4.57"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install uv -e . && python -m tools.upstream "$STACK"
        env:
          STACK: ${{ matrix.stack }}
          UV_TORCH_BACKEND: cpu
