name: difftest
description: Block a change that breaks an attention kernel, makes it less accurate, or slows it

# A list has one item on each line, with no quoting or wildcards. An empty input leaves difftest's own default.
#
# `base` is by default the first parent of a pull request's merge commit, which needs `fetch-depth: 2`. For another
# `head` it is the merge base with the target, and in a merge queue the merge group's base: both need
# `fetch-depth: 0`. Other events must give it.
#
# The extra `fa2` is installed after torch, with --no-build-isolation, and building it needs nvcc.
# The runner's own DIFFTEST_CACHE is ignored: only `cache` names one.
inputs:
  impl:
    description: "List of what to test: FILE.py:FUNC, MODULE:FUNC or a built-in name"
    required: true
  suite:
    description: List of shipped suites and TOML files
    default: pr
  case:
    description: List of further case ids
  ledger:
    description: List of files of known failures
  bench:
    description: List of suites to time
  base:
    description: The revision to compare with. By default, the one that the pull request or the merge group builds on
  head:
    description: The revision to judge. By default, the one that is checked out
  compile-only:
    description: If true, build the checked-out CuTe DSL kernels with no GPU, and compare nothing
    default: "false"
  device:
    description: cpu or cuda
  workers:
    description: A number, or auto
  timeout:
    description: Seconds for one call of a kernel
  compile-timeout:
    description: Seconds for compiling within a call
  delay-seed:
    description: Delays the warps of emulated kernels
  same-bits:
    description: If true, block any change in the bits of an output
    default: "false"
  max-error-growth:
    description: In percent
  max-slowdown:
    description: In percent
  python:
    description: The interpreter that gets difftest, and has the kernel's dependencies
    default: python
  extras:
    description: difftest's extras, with commas between them, such as cute
  cache:
    description: A folder for compiled kernels, which only trusted jobs may write. By default, an empty one
  working-directory:
    description: The folder that paths are relative to
    default: .

outputs:
  folder:
    description: Holds gate.md, gate.xml, gate.html, base/ and head/, or the compile-only run
    value: ${{ steps.difftest.outputs.folder }}
  exit-code:
    description: 0 passes, 1 blocks and 4 refuses. Compile-only has the codes of difftest run
    value: ${{ steps.difftest.outputs.exit-code }}

runs:
  using: composite
  steps:
    # No expression may appear in `run`, where its value would become shell code.
    - id: difftest
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: bash "$ACTION_PATH/.ci/action.sh"
      env:
        ACTION_PATH: ${{ github.action_path }}
        PROPOSED_SHA: ${{ github.event.pull_request.head.sha }}
        TARGET_SHA: ${{ github.event.pull_request.base.sha }}
        QUEUE_BASE_SHA: ${{ github.event.merge_group.base_sha }}
        INPUT_IMPL: ${{ inputs.impl }}
        INPUT_SUITE: ${{ inputs.suite }}
        INPUT_CASE: ${{ inputs.case }}
        INPUT_LEDGER: ${{ inputs.ledger }}
        INPUT_BENCH: ${{ inputs.bench }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_HEAD: ${{ inputs.head }}
        INPUT_COMPILE_ONLY: ${{ inputs.compile-only }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_WORKERS: ${{ inputs.workers }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_COMPILE_TIMEOUT: ${{ inputs.compile-timeout }}
        INPUT_DELAY_SEED: ${{ inputs.delay-seed }}
        INPUT_SAME_BITS: ${{ inputs.same-bits }}
        INPUT_MAX_ERROR_GROWTH: ${{ inputs.max-error-growth }}
        INPUT_MAX_SLOWDOWN: ${{ inputs.max-slowdown }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_EXTRAS: ${{ inputs.extras }}
        INPUT_CACHE: ${{ inputs.cache }}
