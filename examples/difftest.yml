# Copy this to .github/workflows/. Replace OWNER/REPOSITORY@REF with your copy of difftest and one of its
# commits, and make `verdict` a required check. difftest's docs/gate.md has the steps.
name: difftest

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled]
  merge_group:

permissions: {}

# GitHub starts a run for every label. Unless the label is run-on-gpu, that run does nothing: it has a
# concurrency group of its own, and its jobs have other names, so the required checks keep their results.
concurrency:
  group: difftest-${{ github.event.action == 'labeled' && github.event.label.name != 'run-on-gpu' && github.run_id || github.ref }}
  cancel-in-progress: true

env:
  KERNEL: kernel.py:attention

jobs:
  gpu:
    name: ${{ github.event.action == 'labeled' && github.event.label.name != 'run-on-gpu' && 'no-gpu' || 'gpu' }}
    # A fork runs only at the moment when it gets the label, so a later push is not covered.
    # A fork can edit this line: the repository's approval setting is what protects the runner.
    # A merge group has no labels, and needs none: only someone with write access can queue a change.
    if: >-
      github.event_name == 'merge_group' ||
      (github.event.action == 'labeled' && github.event.label.name == 'run-on-gpu') ||
      (github.event.action != 'labeled' && github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          # A pull request's base is its merge commit's first parent. A merge group's may be further back.
          fetch-depth: ${{ github.event_name == 'pull_request' && 2 || 0 }}
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the kernel's dependencies, but not the kernel
        run: |
          python -P -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install torch
      - id: gate
        uses: OWNER/REPOSITORY@REF
        with:
          impl: ${{ env.KERNEL }}
          suite: pr
          bench: perf
          device: cuda # so that a lost GPU is an error, and not a run on the CPU
          extras: cute
          # Forks start with an empty cache, and stay out of the shared one. A merge group may hold a fork.
          cache: ${{ github.event.pull_request.head.repo.full_name == github.repository && format('{0}/difftest', runner.tool_cache) || '' }}
      - if: ${{ !cancelled() && steps.gate.outputs.folder }}
        uses: actions/upload-artifact@v6
        with:
          name: difftest-gate
          path: ${{ steps.gate.outputs.folder }}

  # GitHub counts a skipped job as a pass. This one is never skipped.
  verdict:
    name: ${{ github.event.action == 'labeled' && github.event.label.name != 'run-on-gpu' && 'no-verdict' || 'verdict' }}
    needs: gpu
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - if: ${{ !(github.event.action == 'labeled' && github.event.label.name != 'run-on-gpu') }}
        env:
          RESULT: ${{ needs.gpu.result }}
        run: |
          if [ "$RESULT" = skipped ]; then
            echo "::error::The gate did not run. A maintainer can read this commit, and add the label run-on-gpu."
          fi
          [ "$RESULT" = success ]

  # Builds every variant with no GPU, for forks too. Delete this job unless the kernel is in CuTe DSL.
  compile:
    name: ${{ github.event.action == 'labeled' && github.event.label.name != 'run-on-gpu' && 'no-compile' || 'compile' }}
    if: ${{ !(github.event.action == 'labeled' && github.event.label.name != 'run-on-gpu') }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the kernel's dependencies
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - uses: OWNER/REPOSITORY@REF
        with:
          impl: ${{ env.KERNEL }}
          suite: pr
          compile-only: true
          extras: cute
