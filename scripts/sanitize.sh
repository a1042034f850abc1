#!/usr/bin/env bash
# Builds the fused back end with sanitizers in a temporary folder, and runs the tests that reach its C.
# Any report fails the run. Needs Linux and GCC.
#
#   scripts/sanitize.sh PYTHON address|thread [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 kind=$2
shift 2

# The real model, long prompts and more seeds take the same paths as the other tests, and minutes longer.
left_out='torch or real_model or longer_than_a_step or bf16-1 or bf16-2 or bf16-3 or int8-5'
launch=()
case $kind in
address)
    flags="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    # These checks make the kernels several times slower, and ASan sees most of what they would.
    flags+=" -fno-sanitize-address-use-after-scope -fno-sanitize=pointer-overflow,null,object-size"
    runtime=libasan.so
    tests=(tests/workers/backends --ignore-glob "*/test_torch.py" --ignore-glob "*/test_triton.py")
    ;;
thread)
    flags=-fsanitize=thread
    runtime=libtsan.so
    tests=(tests/workers/backends/test_same_bits.py)
    left_out+=' or ragged or largest or every_shape' # Sizes do not change how threads meet.
    launch=(setarch --addr-no-randomize) # TSan cannot place its memory under every kernel's randomisation.
    ;;
*)
    echo "The sanitizer is address or thread, not $kind." >&2
    exit 2
    ;;
esac
runtime=$(gcc -print-file-name=$runtime)
if [[ ! -f $runtime ]]; then
    echo "GCC has no $runtime. Install it with your system's package manager." >&2
    exit 2
fi

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cp -r workers/tercet_workers "$build"
fused=$build/tercet_workers/backends/fused
rm -f "$fused"/_native*.so
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

# As setup.py builds it, but without the -fwrapv that Python adds, which would hide overflows from UBSan.
echo "Compiling with $flags"
(
    cd "$fused/c"
    ls -- *.c | xargs -P "$(nproc)" -n 1 gcc -c -std=gnu11 -O2 -g1 -ffp-contract=off -fno-omit-frame-pointer \
        -fPIC -DPy_LIMITED_API=0x030B0000 -I"$headers" $flags
    gcc -shared $flags ./*.o -o ../_native.abi3.so -lm -lpthread
)

# Python itself is not instrumented and never frees everything.
# The runtimes intercept C++ exceptions, so that library must be there from the start.
sanitized() {
    "${launch[@]}" env PYTHONPATH="$build" OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false \
        LD_PRELOAD="$runtime $(gcc -print-file-name=libstdc++.so)" \
        ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2:quarantine_size_mb=16 \
        UBSAN_OPTIONS=print_stacktrace=1 \
        TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1 \
        "$python" "$@"
}
sanitized -c 'import sys; from tercet_workers.backends.fused import _native
assert _native.__file__.startswith(sys.argv[1]), f"the tests would load {_native.__file__}"' "$build"
sanitized -m pytest --capture=sys -p no:cacheprovider -k "not ($left_out)" "${tests[@]}" "$@"
