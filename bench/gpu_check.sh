#!/usr/bin/env bash
# Builds, tests, sanitizes and times the kernels on an offline GPU host, within 8 minutes.
# It needs nvcc, compute-sanitizer, ninja, and a Python with torch, setuptools,
# pybind11, pytest, tabulate and matplotlib. It installs into a temporary folder.
set -u

if [[ $# -ne 1 || $1 == -* ]]; then
  echo "usage: [PYTHON=python3] bench/gpu_check.sh FOLDER_FOR_LOGS" >&2
  exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) && cd "$(dirname "$0")/.." && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
rm -f "$out"/{build,doctor,tests,sanitizer,bench}.log "$out"/{mma,wgmma}.json "$out/summary.txt"
python=${PYTHON:-python3}
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# stage LOG NAME SECONDS COMMAND...
stage() {
  local log=$1 name=$2 limit=$3 start=$SECONDS verdict
  shift 3
  timeout --kill-after=3 "$limit" "$@" >"$work/$name.txt" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict="TIMED OUT" ;;
    *) verdict=FAILED ;;
  esac
  { echo "==== $name: $*"; cat "$work/$name.txt"; } >"$work/$name.whole"
  flock "$work" cat "$work/$name.whole" >>"$out/$log"
  printf '%-15s %-10s %4d s  %-14s %.100s\n' "$name" "$verdict" $((SECONDS - start)) "$log" \
    "$(tail -n 1 "$work/$name.txt")" | tee -a "$work/verdicts"
}

# The build ends by 220 s, the checks by 355 s and the timings by 475 s.
# Without this stage, a host with no GPU would pass by skipping every test.
stage doctor.log gpu 30 "$python" -c \
  'import torch; print(torch.cuda.get_device_name(), torch.cuda.get_device_capability())' &
stage build.log build 220 "$python" -m pip install --verbose --no-build-isolation --no-deps \
  --no-index --target "$work/site" .
wait
kernels=(mma)
grep -qF '(9, 0)' "$work/gpu.txt" && kernels+=(wgmma)

# These share the GPU. A fault spoils its whole process, so wgmma's tests have their own.
left=$((355 - SECONDS))
pytest=("$python" -m pytest -m gpu -v --tb=short --maxfail 20 -p no:cacheprovider
  --continue-on-collection-errors)
stage doctor.log doctor "$left" "$python" -m lionk_cuda doctor &
stage tests.log tests-mma "$left" "${pytest[@]}" --basetemp "$work/mma" -k "not wgmma" &
if [[ ${kernels[-1]} == wgmma ]]; then
  stage tests.log tests-wgmma "$left" "${pytest[@]}" --basetemp "$work/wgmma" -k wgmma &
fi
for tool in memcheck racecheck synccheck; do
  # Without torch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage sanitizer.log "$tool" "$left" compute-sanitizer \
    --tool "$tool" --kernel-name kns=lionk --report-api-errors no --error-exitcode 1 \
    --launch-timeout 100 "$python" -m bench.every_kernel &
done
wait

for kernel in "${kernels[@]}"; do
  results=$work/results-$kernel
  stage bench.log "bench-$kernel" 55 "$python" -m bench --device cuda --kernels "$kernel" \
    --suites muon --dtypes fp32 --workloads gpt2 llama-1b per-head resnet-50 \
    --peers torch.optim.Muon --rounds 3 --no-launches --minutes 0.6 --out "$results"
  [[ -f $results/bench.json ]] && cp "$results/bench.json" "$out/$kernel.json"
done

{
  echo
  grep -E '^\| (muon, |torch.optim.Muon |lionk (mma|wgmma) +\|)' "$out/bench.log" |
    cut -d '|' -f 2,3,5,6,10
  cat "$work/verdicts"
} | tee "$out/summary.txt"
! grep -qvE '^\S+ +passed' "$work/verdicts"
