# The commands gpu-pack and gpu-test of ./dev, which sources this file. See docs/gpu-test.md.

# gpu_pack [FOLDER]; it is an archive because oneDNN alone has 38 MiB.
gpu_pack() {
    local folder=${1:-$PWD/build/gpu-pack}
    [[ $folder == /* ]] || folder=$caller/$folder
    configure build
    if ! grep -q tests/gpu/gpu-checks build/build.ninja; then
        echo "dev: gpu-pack needs the CUDA toolkit; install it, delete build, and try again" >&2
        exit 1
    fi
    need 'command -v patchelf' patchelf
    local library files
    library=$(basename "$(readlink -m build/libzerocast.so)")
    files=(zerocast "$library" tests/gpu/{gpu-checks,gpu-speed} tests/gpu/{zerocast,gpu-checks,gpu-speed}-sim
        tests/gpu/libzerocast-sim.so python/_binding.abi3.so)
    compile build "${files[@]}"
    files=("${files[@]/#/build/}")
    (
        staging=$(mktemp -d)
        trap 'rm -rf "$staging"' EXIT
        mkdir -p "$staging"/{bin,lib} "$folder"
        install -s "${files[@]}" "$staging/bin"
        # The C library must be the machine's own.
        ldd "${files[@]}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|mvec|dl|rt|pthread|resolv)\./ { print $3 }' | sort -u |
            xargs cp -L -t "$staging/lib"
        # LD_LIBRARY_PATH would force these libraries on PyTorch too. The old kind of search path also serves their needs.
        for file in "$staging"/bin/*; do patchelf --force-rpath --set-rpath '$ORIGIN/../lib:$ORIGIN/lib' "$file"; done
        mv "$staging/bin/$library" "$staging/libzerocast-core.so"
        mv "$staging/bin/_binding.abi3.so" "$staging"
        if [[ -x $python ]]; then
            "$python" tests/gpu/pytorch/backend.py build/tests/gpu/libzerocast-sim.so
            install -s build/tests/gpu/libtorch-sim.so "$staging/bin"
            "$python" -c 'import importlib.util as u; print(u.find_spec("torch").origin)' >"$staging/torch-sim-origin"
        fi
        git describe --always --dirty >"$staging/commit" 2>/dev/null || echo unknown >"$staging/commit"
        tar -C "$staging" --owner=0 --group=0 -czf "$folder/programs.tar.gz" .
    )
    du -h "$folder/programs.tar.gz" >&2
}

gpu_test() {
    local root=$PWD interpreter=python3
    # The PyTorch in .tools may have no CUDA, so only the simulator takes it.
    [[ " $* " == *" --simulated "* && -x $python ]] && interpreter=$root/$python
    if [[ " $* " != *" --help "* && (! -d build/gpu-pack || -f build/build.ninja) ]]; then
        gpu_pack
    fi
    cd "$caller"
    exec "${PYTHON:-$interpreter}" "$root/tests/gpu/hardware/main.py" "$@"
}
