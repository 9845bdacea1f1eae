#include "plan/slicing.h"

zc_slicing zc_slicing_of(int parts, int dim, int dims, const int64_t *shape, const int64_t *sections) {
    if (parts == 1)
        return (zc_slicing){1};
    zc_slicing slicing = {parts, dim, .inner = 1};
    for (int i = dim + 1; i < dims; i++)
        slicing.inner *= (uint64_t)shape[i];
    for (; slicing.sections < ZC_MAX_DIMS && sections[slicing.sections]; slicing.sections++)
        slicing.lengths[slicing.sections] = sections[slicing.sections];
    if (!slicing.sections)
        slicing.lengths[slicing.sections++] = shape[dim];
    for (int i = 0; i < slicing.sections; i++)
        slicing.row += slicing.inner * (uint64_t)slicing.lengths[i];
    return slicing;
}

/* The section that an element of a slice's row is in. */
static void find_section(const zc_slicing *slicing, uint64_t element, uint64_t *start, uint64_t *count) {
    *start = 0;
    for (const int64_t *length = slicing->lengths; element - *start >= (*count = (uint64_t)*length * slicing->inner);
         length++)
        *start += *count;
}

zc_sliced_run zc_run_at_local(const zc_slicing *slicing, int part, uint64_t local) {
    if (slicing->parts <= 1)
        return (zc_sliced_run){0, local, local, UINT64_MAX};
    uint64_t within = local % slicing->row, start, count;
    find_section(slicing, within, &start, &count);
    uint64_t global = (local - within + start) * (uint64_t)slicing->parts + (uint64_t)part * count + within - start;
    return (zc_sliced_run){part, local, global, start + count - within};
}

zc_sliced_run zc_run_at_global(const zc_slicing *slicing, uint64_t global) {
    if (slicing->parts <= 1)
        return (zc_sliced_run){0, global, global, UINT64_MAX};
    uint64_t parts = (uint64_t)slicing->parts, within = global % (slicing->row * parts), start, count;
    find_section(slicing, within / parts, &start, &count);
    uint64_t in_section = within - start * parts;
    return (zc_sliced_run){(int)(in_section / count), (global - within) / parts + start + in_section % count, global,
                           count - in_section % count};
}
