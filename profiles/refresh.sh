#!/usr/bin/env bash
# Remakes the files in profiles/ that need no GPU. Run it from the project's root, on an idle
# machine, with the `cuda` and `models` extras installed.
set -euo pipefail

profile() { python -m tvm_norm_rule.profile "${@:2}" --format markdown --output "profiles/$1.md"; }

profile qwen3
profile llama-2-7b --model llama-2-7b --quantization q4f16_1 --prefill 6
profile decode-step --model qwen3 --from-transformers --context 4096 --function decode
for arch in sm_75 sm_80 sm_89 sm_90 sm_100 sm_120; do
  profile "norms-$arch" --norms --peers --rows 6 --arch "$arch"
done

profile real-sizes --norms --real-sizes

profile cpu-smollm2-135m --model smollm2-135m --target llvm
rm -rf build/quick && mkdir -p build
python -m tvm_norm_rule.profile --norms --quick --target llvm --export build/quick > /dev/null
profile cpu-norms --replay build/quick --peers

report=$(python examples/compile_time.py)
echo "$report" > profiles/compile-time.md

# Each takes about an hour of one core.
report=$(python examples/architectures.py)
decoders=$(python -m tvm_norm_rule.standin python examples/decoders.py)
printf '%s\n\n%s\n' "$report" "$decoders" > profiles/architectures.md

# Its first five rows need mlc-llm.
report=$(python examples/launches.py)
echo "$report" > profiles/launches.md

# Its peers need quack-kernels and flashinfer-python.
report=$(python examples/count_peers.py)
echo "$report" > profiles/peers.md
