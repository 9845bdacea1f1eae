#include "tests/support/muon_twin.h"

#include <stdio.h>
#include <stdlib.h>

const zc_muon_settings usual_muon = {.steps = 5, .coefficients = {3, {3.4445, -4.775, 2.0315}}, .eps = 1e-7};

/* out[n, m] = a[n, k] b, where b's element (l, j) is at l * down + j * across. */
static void multiply(double *out, const double *a, const double *b, size_t n, size_t k, size_t m, size_t down,
                     size_t across) {
    for (size_t i = 0; i < n * m; i++) {
        out[i] = 0;
        for (size_t l = 0; l < k; l++)
            out[i] += a[i / m * k + l] * b[l * down + i % m * across];
    }
}

void orthogonalise_plainly(const zc_muon_settings *settings, zc_muon_shape shape, double *matrix) {
    size_t n = zc_min(shape.rows, shape.columns), m = zc_max(shape.rows, shape.columns);
    const double *c = settings->coefficients.values;
    double *x = calloc(2 * n * (m + n) + 1, sizeof *x), *zx = x + n * m, *r = zx + n * m, *z = r + n * n, squares = 0;
    if (!x)
        abort();
    for (size_t i = 0; i < n * m; i++)
        squares += matrix[i] * matrix[i];
    for (size_t i = 0; i < n * m; i++)
        x[i] = matrix[shape.rows > n ? i % m * n + i / m : i] / fmax(sqrt(squares), settings->eps);
    for (int64_t step = 0; step < settings->steps; step++) {
        multiply(r, x, x, n, m, n, 1, m);
        multiply(z, r, r, n, n, n, n, 1);
        for (size_t i = 0; i < n * n; i++)
            z[i] = c[1] * r[i] + c[2] * z[i];
        multiply(zx, z, x, n, n, m, m, 1);
        for (size_t i = 0; i < n * m; i++)
            x[i] = c[0] * x[i] + zx[i];
    }
    for (size_t i = 0; i < n * m; i++)
        matrix[shape.rows > n ? i % m * n + i / m : i] = x[i];
    free(x);
}

static double uniform(uint64_t stream, size_t index) {
    return (double)(zc_mix(stream, index) >> 40) * 0x1p-23 - 1;
}

/* The relative error. As in a real gradient, one direction stands far out, and all values are tiny. */
static double error_on(zc_device *device, zc_stream *stream, const zc_muon_settings *settings, zc_muon_shape shape) {
    size_t count = shape.rows * shape.columns, bytes = zc_round_up(count, ZC_BLOCK) * sizeof(uint16_t);
    size_t room = zc_muon_workspace_for(settings, shape, device->caller_stream != NULL).bytes;
    double *expected = calloc(count, sizeof *expected), squares[2] = {0};
    uint16_t *values = calloc(count, sizeof *values);
    void *memory;
    if (!expected || !values || device->reserve(device, bytes + room, &memory) != ZC_OK)
        abort();
    for (size_t i = 0; i < count; i++) {
        values[i] = zc_bf16_narrow(
            (float)(1e-7 * (uniform(0, i) + 8 * uniform(1, i / shape.columns) * uniform(2, i % shape.columns))));
        expected[i] = zc_bf16_widen(values[i]);
    }
    orthogonalise_plainly(settings, shape, expected);
    device->convert(device, stream, memory, ZC_BF16, values, ZC_BF16, count);
    zc_orthogonalise(device, stream, settings, shape, memory, (char *)memory + bytes);
    device->convert(device, stream, values, ZC_BF16, memory, ZC_BF16, count);
    zc_stream_drain(stream);
    for (size_t i = 0; i < count; i++) {
        squares[0] += pow(zc_bf16_widen(values[i]) - expected[i], 2);
        squares[1] += pow(expected[i], 2);
    }
    device->release(device, memory, bytes + room);
    free(expected);
    free(values);
    return sqrt(squares[0] / squares[1]);
}

const char *flaw_in_orthogonalisation(zc_device *device, zc_stream *stream) {
    /* The last two span several of a CPU's tiles. */
    static const zc_muon_shape shapes[] = {{1, 9},   {5, 1},   {24, 24}, {33, 29},
                                           {17, 70}, {96, 24}, {790, 3}, {195, 293}};
    static char flaw[200];
    bool on_gpu = device->caller_stream != NULL;
    if (device->load_products(device) != ZC_OK)
        return zc_last_error();
    for (size_t i = 0; i < 3 * ZC_COUNT_OF(shapes) - (on_gpu ? 3 : 2); i++) {
        zc_muon_settings settings = usual_muon;
        settings.method = i % 3 == 1 ? ZC_MUON_STANDARD : ZC_MUON_GRAM;
        settings.steps = i % 3 == 2 && !on_gpu ? 6 : 5 - (i % 3 == 2);
        double error = error_on(device, stream, &settings, shapes[i / 3]);
        snprintf(flaw, sizeof flaw, "%zu x %zu, method %d, %d steps: off by %g", shapes[i / 3].rows,
                 shapes[i / 3].columns, (int)settings.method, (int)settings.steps, error);
        /* A CPU rounds only the result to bf16. */
        if (!(error < (on_gpu ? 0.08 : 0.004)))
            return flaw;
    }
    return NULL;
}
