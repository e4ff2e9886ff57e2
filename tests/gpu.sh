#!/usr/bin/env bash
# Runs every GPU operation against its CPU twin: plainly, then under compute-sanitizer's memcheck and racecheck.
#
#     tests/gpu.sh [plain] [memcheck] [racecheck] [-- TEST_NAME...]
#
# OMNI_LAUNCH, OMNI_TWINS  prebuilt omni-launch and `twins` test executables; with both, cargo is not needed
# COMPUTE_SANITIZER        its path, if it is neither on PATH nor in the CUDA toolkit's usual place
# OMNI_TEST_CUBINS         a folder made by `python -m tests.cuda.cubins`, whose kernels run instead of being compiled here
# OMNI_TEST_JOBS           how many tests run at once (default: one for each core)
# OMNI_TEST_SECONDS        how long each may take (default: 240)
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "error: $1" >&2
    exit 1
}

passes=()
while (($#)) && [[ $1 != -- ]]; do
    [[ $1 =~ ^(plain|memcheck|racecheck)$ ]] || fail "there is no pass \`$1\`; choose from plain, memcheck and racecheck"
    passes+=("$1")
    shift
done
(($#)) && shift
((${#passes[@]})) || passes=(plain memcheck racecheck)

sanitizer=${COMPUTE_SANITIZER:-$(command -v compute-sanitizer || echo "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer")}
if [[ ${passes[*]} == *check* ]] && ! command -v "$sanitizer" >/dev/null; then
    fail "compute-sanitizer was not found; install the CUDA toolkit, set COMPUTE_SANITIZER, or run \`$0 plain\`"
fi

if [[ -z ${OMNI_LAUNCH:-} || -z ${OMNI_TWINS:-} ]]; then
    artifacts=$(cargo build --release --workspace --locked --bins --tests --message-format json-render-diagnostics)
    executables=$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$artifacts")
    : "${OMNI_LAUNCH:=$(grep '/omni-launch$' <<<"$executables")}"
    : "${OMNI_TWINS:=$(grep '/twins-[0-9a-f]*$' <<<"$executables")}"
fi

[[ -d .venv ]] && export VIRTUAL_ENV=${VIRTUAL_ENV:-$PWD/.venv}
"$OMNI_LAUNCH" doctor
LD_LIBRARY_PATH=$("$OMNI_LAUNCH" doctor --library-path)
if [[ -n ${OMNI_TEST_CUBINS:-} ]]; then
    [[ -f $OMNI_TEST_CUBINS/libnvrtc.so ]] || fail "$OMNI_TEST_CUBINS was not made by \`python -m tests.cuda.cubins\`"
    # The folder's NVRTC compiles nothing, so any kernel that runs has come from the folder's cache.
    XDG_CACHE_HOME=$(realpath "$OMNI_TEST_CUBINS")
    export XDG_CACHE_HOME
    LD_LIBRARY_PATH=$XDG_CACHE_HOME:$LD_LIBRARY_PATH
    echo "== Running the kernels in" "$XDG_CACHE_HOME"/omni/kernels/*
fi
export LD_LIBRARY_PATH

# racecheck takes so long over these that several processes share the cases of each.
shared='^(adapters::(inputs|large)|attention::long|epilogue::|fp8::layers|image::conv|(int8|rows)::activations|quantized_attention::any)'
shares=4

# Prints the pass, the test and the share of its cases for each process that a pass needs, the longest first.
list_jobs() {
    local pass=$1 skipped=() tests test
    shift
    [[ $pass == plain ]] || skipped=(--skip huge)
    # These are nearly all cuBLASLt's work.
    [[ $pass == racecheck ]] && skipped+=(--skip rehearsal --skip memory::)
    tests=$("$OMNI_TWINS" --ignored "$@" "${skipped[@]}" --list | sed -n 's/: test$//p')
    [[ -n $tests ]] || fail "no test of $pass matches \`$*\`"
    for test in $(grep -E "huge|$shared" <<<"$tests") $(grep -vE "huge|$shared" <<<"$tests"); do
        if [[ $pass == racecheck && $test =~ $shared ]]; then
            seq --format "$pass $test %g/$shares" "$shares"
        else
            echo "$pass $test 1/1"
        fi
    done
}

# Runs one of those, and prints its report only if it fails. A test has a process of its own, so that a kernel that
# faults or hangs takes no other test with it.
run_job() {
    local pass=$1 test=$2 name="$1 $2 $3" limit=${OMNI_TEST_SECONDS:-240} tool=() report status ours
    [[ $pass == memcheck ]] && tool=("$sanitizer" --tool memcheck --error-exitcode 1)
    # racecheck also reports on cuBLASLt's Hopper kernels, and crashes if told to leave them out.
    [[ $pass == racecheck ]] && tool=("$sanitizer" --tool racecheck --print-limit 0)
    name=${name% 1/1} report=$(mktemp -p "$reports")
    OMNI_TEST_PASS=$pass OMNI_TEST_SHARE=$3 \
        timeout --kill-after 5 "$limit" "${tool[@]}" "$OMNI_TWINS" --ignored --exact "$test" &>"$report" &
    # `timeout` starts a process group, which a signal to ours would miss.
    trap 'kill $!; exit 1' INT TERM
    wait $!
    status=$?
    ours=$(grep -E '========= .*(Error|Warning|access at)' "$report" | grep -vE 'nvjet|cudnn|xmma|cutlass' | head -n 20)
    if ((status == 124)); then
        echo "FAILED $name: it did not end within $limit s"
    elif ((status)); then
        printf '%s\n' "$(grep -vE 'nvjet|Host Frame' "$report" | head -n 200)" "FAILED $name: status $status"
    elif [[ $pass == racecheck && -n $ours ]]; then
        printf '%s\n' "$ours" "FAILED $name: it reports on our kernels"
    else
        echo "ok $name ($SECONDS s)"
        return
    fi
    return 1
}

reports=$(mktemp -d)
trap 'rm -r "$reports"' EXIT
export -f run_job
export sanitizer reports OMNI_TWINS

# Runs the lines of its argument side by side.
run_jobs() {
    xargs --no-run-if-empty --max-procs "${OMNI_TEST_JOBS:-$(nproc)}" --max-args 3 bash -c 'run_job "$@"' _ <<<"$1"
}

plain= sanitized=
[[ ${passes[*]} == *plain* ]] && plain=$(list_jobs plain "$@")
for pass in racecheck memcheck; do
    [[ ${passes[*]} == *$pass* ]] && sanitized+=$(list_jobs "$pass" "$@")$'\n'
done
run_jobs "plain kernels_load_on_every_route 1/1" || fail "the kernels do not load"
failed=
run_jobs "$plain" || failed=1
run_jobs "$sanitized" || failed=1
[[ -z $failed ]] || fail "some tests FAILED, as shown above"
echo "Passed ${passes[*]} in $SECONDS s."
