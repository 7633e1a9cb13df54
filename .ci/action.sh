#!/usr/bin/env bash
# The one step of action.yml. Inputs arrive in the environment, and are only ever data.
# shellcheck disable=SC2153  # INPUT_CASE is not a misspelling of INPUT_BASE.
set -euo pipefail

scratch=$(mktemp -d "$RUNNER_TEMP/difftest.XXXXXX")
out=$scratch/results
log=$scratch/log
words=()

refuse() {
  printf 'ERROR: %s\n' "$1" | tee -a "$log" >&2
  exit 4
}

finish() {
  local code=$?
  printf 'folder=%s\nexit-code=%s\n' "$out" "$code" >>"$GITHUB_OUTPUT"
  if [[ -f $out/gate.md ]]; then
    cat "$out/gate.md"
  else
    # Indented, so that nothing a kernel printed is taken for Markdown.
    printf '### difftest exited with %s\n\n' "$code"
    tail -n 40 "$log" | tail -c 20000 | tr -d '\000-\010\013-\037' | sed 's/^/    /'
  fi >>"$GITHUB_STEP_SUMMARY"
  exit "$code"
}

# add_each PREFIX LIST: a word for each line that is not blank.
add_each() {
  local item
  while read -r item; do
    [[ $item != -* ]] || refuse "${item@Q} looks like an option. Write a path as ./NAME."
    [[ -z $item ]] || words+=("$1$item")
  done <<<"${2//$'\r'/}"
}

add() {
  [[ -z $2 ]] || words+=("$1=$2")
}

# is_on NAME VALUE. A misspelt `true` must not turn a check off.
is_on() {
  [[ $2 == true || $2 == false || -z $2 ]] || refuse "$1 is ${2@Q}. Write true or false."
  [[ $2 == true ]]
}

commit() {
  git rev-parse --quiet --verify --end-of-options "$1^{commit}"
}

pip_install() {
  "${python[@]}" -m pip install --quiet "$@" 2>&1 | tee -a "$log" || refuse "difftest could not be installed."
}

find_revisions() {
  local fetch='Give actions/checkout fetch-depth: 0'
  head=$(commit "${INPUT_HEAD:-HEAD}") || refuse "head ${INPUT_HEAD@Q} is not a commit here. $fetch."
  if [[ -n $INPUT_BASE ]]; then
    base=$(commit "$INPUT_BASE") || refuse "base ${INPUT_BASE@Q} is not a commit here. $fetch."
  elif [[ -n $QUEUE_BASE_SHA ]]; then
    # A queue that rebases puts several commits on its base, so the head's parent would not do.
    base=$(commit "$QUEUE_BASE_SHA") || refuse "the merge group's base was not fetched. $fetch."
    [[ $(git merge-base "$base" "$head") == "$base" && $base != "$head" ]] ||
      refuse "what is checked out does not build on the merge group's base. $fetch, and no ref."
  elif [[ -z $PROPOSED_SHA ]]; then
    refuse "this is neither a pull request nor a merge group. Set the input base."
  elif [[ $(commit "$head^2") == "$PROPOSED_SHA" ]]; then
    # GitHub's trial merge. The event's own base may be older than what was merged into.
    base=$(commit "$head^1")
  elif [[ $(git rev-parse --is-shallow-repository) == true ]] || ! base=$(git merge-base "$TARGET_SHA" "$head"); then
    refuse "the pull request's base was not fetched. $fetch, or 2 for its merge commit."
  elif [[ $base == "$head" ]]; then
    refuse "what is checked out has none of the pull request's changes. Give actions/checkout no ref."
  fi
}

: >"$log"
trap finish EXIT

add_each --impl= "$INPUT_IMPL"
((${#words[@]})) || refuse "the input impl is empty. Name your kernel, as FILE.py:FUNC."
add_each --case= "$INPUT_CASE"
add_each --ledger= "$INPUT_LEDGER"
add -n "$INPUT_WORKERS"
add --device "$INPUT_DEVICE"
add --timeout "$INPUT_TIMEOUT"
add --compile-timeout "$INPUT_COMPILE_TIMEOUT"
add --delay-seed "$INPUT_DELAY_SEED"
if is_on compile-only "$INPUT_COMPILE_ONLY"; then
  if is_on same-bits "$INPUT_SAME_BITS" ||
    [[ -n $INPUT_BASE$INPUT_HEAD$INPUT_BENCH$INPUT_MAX_ERROR_GROWTH$INPUT_MAX_SLOWDOWN ]]; then
    refuse "compile-only compares nothing. Leave out base, head, bench, same-bits and the two limits."
  fi
  add_each "" "$INPUT_SUITE"
  words=(run --compile-only "${words[@]}")
else
  add_each --suite= "$INPUT_SUITE"
  add_each --bench= "$INPUT_BENCH"
  add --max-error-growth "$INPUT_MAX_ERROR_GROWTH"
  add --max-slowdown "$INPUT_MAX_SLOWDOWN"
  if is_on same-bits "$INPUT_SAME_BITS"; then words+=(--same-bits); fi
  find_revisions
  words=(gate "$base" "$head" "${words[@]}")
fi

[[ $INPUT_EXTRAS =~ ^[a-z0-9,]*$ ]] || refuse "extras is ${INPUT_EXTRAS@Q}. Write names and commas, as cute,fa2."
# -P keeps the caller's own files from standing in for pip or difftest. It came with Python 3.11.
python=("$INPUT_PYTHON" -P)
"${python[@]}" -c '' || refuse "${INPUT_PYTHON@Q} is not Python 3.11 or later. Set the input python."
package=$ACTION_PATH${INPUT_EXTRAS:+[$INPUT_EXTRAS]}
if [[ ,$INPUT_EXTRAS, == *,fa2,* ]]; then
  # flash-attn's setup.py imports torch, and must build against the one that will run. Without isolation
  # pip fetches no build tools, so they come first, with difftest's torch.
  pip_install "$ACTION_PATH" 'setuptools>=77' wheel ninja
  pip_install --no-build-isolation "$package"
else
  pip_install "$package"
fi

# The cache holds code that will run, so nothing is taken from an earlier job unasked.
DIFFTEST_CACHE=$(realpath -m -- "${INPUT_CACHE:-$scratch/cache}")
export DIFFTEST_CACHE
"${python[@]}" -u -m difftest "${words[@]}" "--out=$out" 2>&1 | tee -a "$log"
