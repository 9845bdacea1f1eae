/* With R = X X' and Z = b R + c R R, a step is X = a X + Z X. A tall matrix is taken from the other side, so R is
 * always the smaller square.
 *
 * The Gram form takes several steps without touching X. It carries R along, as R = (a + Z) R (a + Z), collects the
 * factors a + Z in Q, and ends with X = Q X. The rounding errors of R grow by a squared at each step, so before they
 * matter it starts again from X. */
#include "actors/optimizer/newton_schulz.h"

typedef struct iteration {
    zc_device *device;
    zc_stream *stream;
    float a, b, c;
    zc_muon_shape shape;
    size_t side;
    zc_dtype dtype;
    void *library, *x, *next_x, *r, *z, *q, *spare;
} iteration;

static void exchange(void **first, void **second) {
    void *kept = *first;
    *first = *second;
    *second = kept;
}

static bool is_tall(const iteration *self) {
    return self->shape.rows > self->shape.columns;
}

static void multiply(const iteration *self, zc_product_job job) {
    job.dtype = self->dtype;
    job.workspace = self->library;
    self->device->multiply(self->device, self->stream, &job);
}

/* out = alpha left right + beta right. All these squares are polynomials of R, so their products are symmetric. */
static void multiply_squares(const iteration *self, void *out, float alpha, const void *left, const void *right,
                             float beta) {
    multiply(self, (zc_product_job){out, left, right, right, self->side, self->side, self->side, alpha, beta,
                                    .is_symmetric = true});
}

static void compute_r(const iteration *self) {
    multiply(self, (zc_product_job){self->r, self->x, self->x, NULL, self->side, self->side,
                                    zc_max(self->shape.rows, self->shape.columns), 1, 0, is_tall(self), !is_tall(self),
                                    true});
}

/* X = factor X + beta X. */
static void apply_to_x(iteration *self, const void *factor, float beta) {
    multiply(self, (zc_product_job){self->next_x, is_tall(self) ? self->x : factor, is_tall(self) ? factor : self->x,
                                    beta != 0 ? self->x : NULL, self->shape.rows, self->shape.columns, self->side, 1,
                                    beta, .b_is_transposed = is_tall(self)});
    exchange(&self->x, &self->next_x);
}

static void take_plain_step(iteration *self) {
    compute_r(self);
    multiply_squares(self, self->z, self->c, self->r, self->r, self->b);
    apply_to_x(self, self->z, self->a);
}

static void take_gram_steps(iteration *self, int64_t steps) {
    size_t side = self->side;
    compute_r(self);
    for (int64_t step = 0; step < steps; step++) {
        multiply_squares(self, self->z, self->c, self->r, self->r, self->b);
        if (step == 0) {
            self->device->copy_matrix(self->device, self->stream,
                                      &(zc_matrix_job){self->q, self->z, self->dtype, self->dtype, side, side, side,
                                                       side, .diagonal = self->a});
        } else {
            multiply_squares(self, self->spare, 1, self->z, self->q, self->a);
            exchange(&self->q, &self->spare);
        }
        if (step + 1 < steps) {
            multiply_squares(self, self->spare, 1, self->z, self->r, self->a);
            multiply_squares(self, self->r, 1, self->z, self->spare, self->a);
        }
    }
    apply_to_x(self, self->q, 0);
}

/* So many steps, at most `left`, may follow from one R. With the usual coefficients it is five in fp32 and three in
 * fp16. The first run in fp16 is one shorter, since X is still far from orthogonal. */
static int64_t gram_run(const iteration *self, int64_t left, bool is_first) {
    double allowed = self->dtype == ZC_F32 ? 1e6 : is_first ? 2e2 : 2e3, growth = (double)self->a * self->a;
    int64_t steps = 1;
    while (steps < left && pow(growth, (double)steps + 1) <= allowed)
        steps++;
    return steps;
}

/* The norm is taken before the type changes, since fp16 could not hold a small gradient. */
static void normalise(const iteration *self, void *matrix, zc_exact_sum *squares, float least_norm) {
    zc_device *device = self->device;
    size_t count = self->shape.rows * self->shape.columns, padded = zc_round_up(count, ZC_BLOCK);
    device->zero(device, self->stream, zc_element(matrix, ZC_BF16, count), zc_bytes_of(ZC_BF16, padded - count));
    device->zero(device, self->stream, squares, sizeof *squares);
    device->sum(device, self->stream,
                &(zc_sum_job){self->next_x, ZC_BF16, ZC_BF16, (const void *[]){matrix}, 1, padded, false, squares});
    device->copy_matrix(device, self->stream,
                        &(zc_matrix_job){self->x, matrix, self->dtype, ZC_BF16, self->shape.rows, self->shape.columns,
                                         self->shape.columns, self->shape.columns, squares, least_norm});
}

void zc_orthogonalise(zc_device *device, zc_stream *stream, const zc_muon_settings *settings, zc_muon_shape shape,
                      void *matrix, void *workspace) {
    bool on_gpu = device->caller_stream != NULL, takes_gram_form = zc_muon_takes_gram_form(settings, shape);
    zc_muon_workspace sizes = zc_muon_workspace_for(settings, shape, on_gpu);
    char *library = (char *)workspace + sizes.norm, *x = library + sizes.library, *squares = x + 2 * sizes.matrix;
    const double *coefficients = settings->coefficients.values;
    iteration self = {device,
                      stream,
                      (float)coefficients[0],
                      (float)coefficients[1],
                      (float)coefficients[2],
                      shape,
                      zc_min(shape.rows, shape.columns),
                      zc_muon_dtype(settings, shape, on_gpu),
                      library,
                      x,
                      x + sizes.matrix,
                      squares,
                      squares + sizes.square};
    if (takes_gram_form) {
        self.q = squares + 2 * sizes.square;
        self.spare = squares + 3 * sizes.square;
    }
    normalise(&self, matrix, workspace, fmaxf((float)settings->eps, 1e-30F));
    for (int64_t left = settings->steps, run; left > 0; left -= run) {
        run = takes_gram_form ? gram_run(&self, left, left == settings->steps) : 1;
        if (run > 1)
            take_gram_steps(&self, run);
        else
            take_plain_step(&self);
    }
    device->convert(device, stream, matrix, ZC_BF16, self.x, self.dtype, shape.rows * shape.columns);
}
