# The commands gpu-pack and gpu-test of ./dev, which sources this file.

gpu_pack() {
    configure build
    if ! grep -q tests/gpu/gpu-checks build/build.ninja; then
        echo "dev: this needs the CUDA toolkit, with nvcc and nccl.h" >&2
        exit 1
    fi
    local programs=(zerocast tests/gpu/gpu-checks tests/gpu/gpu-speed)
    compile build "${programs[@]}"
    mkdir -p build/gpu-pack
    install -s "${programs[@]/#/build/}" build/gpu-pack
    ldd "${programs[@]/#/build/}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|resolv)\./ { print $3 }' | sort -u |
        xargs cp -L -t build/gpu-pack
}

gpu_test() {
    if [[ ! -d build/gpu-pack || -f build/build.ninja ]]; then
        gpu_pack
    fi
    tests/gpu/hardware/run.sh "$PWD/build/gpu-pack"
}
