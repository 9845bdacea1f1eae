/* Cuts the layers into the stages' contiguous parts. */
#include <ctype.h>
#include <math.h>
#include <regex.h>
#include <stdlib.h>
#include <strings.h>

#include "base/numbers.h"
#include "plan/pipeline/pipeline.h"

enum { BISECTIONS = 100, LONGEST_PATTERN = 1000, MOST_ANCHORS = 6 };

static bool fits_under(const double *sums, int layers, int parts, double limit) {
    int end = 0;
    for (int part = 0; part < parts; part++)
        for (int begin = end; end < layers && sums[end + 1] - sums[begin] <= limit;)
            end++;
    return end == layers;
}

static double least_bottleneck(const double *sums, int layers, int parts) {
    double low = 0, high = sums[layers];
    for (int i = 0; i < BISECTIONS; i++)
        *(fits_under(sums, layers, parts, (low + high) / 2) ? &high : &low) = (low + high) / 2;
    return high;
}

/* Among the splits with that bottleneck, the most even one. On a tie, early parts are the longer. */
static void even_out(const double *sums, int layers, int parts, double *unevenness, int *begins) {
    double limit = least_bottleneck(sums, layers, parts);
    for (int end = 1; end <= layers; end++)
        unevenness[end] = INFINITY;
    for (int part = 0; part < parts; part++) {
        for (int end = layers; end >= 0; end--) {
            unevenness[end] = INFINITY;
            for (int begin = end - 1; begin >= 0 && sums[end] - sums[begin] <= limit; begin--) {
                double total = unevenness[begin] + (sums[end] - sums[begin]) * (sums[end] - sums[begin]);
                if (total < unevenness[end]) {
                    unevenness[end] = total;
                    begins[part * (layers + 1) + end] = begin;
                }
            }
        }
    }
}

static zc_status check_counts(int layers, int parts) {
    if (layers > ZC_MAX_LAYERS || parts < 1 || parts > layers)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%d layers cannot be cut into %d parts: each needs a layer, and a pipeline has at most %d",
                       layers, parts, ZC_MAX_LAYERS);
    return ZC_OK;
}

zc_status zc_balance(const double *costs, int layers, int parts, int *lengths) {
    ZC_NEED(costs);
    ZC_NEED(lengths);
    ZC_TRY(check_counts(layers, parts));
    double largest = 0;
    for (int i = 0; i < layers; i++) {
        if (!isfinite(costs[i]) || costs[i] < 0)
            return ZC_FAIL(ZC_ERR_INPUT, "layer %d cannot cost %g", i, costs[i]);
        largest = fmax(largest, costs[i]);
    }
    size_t row = (size_t)layers + 1;
    double *sums = calloc(2 * row, sizeof *sums);
    int *begins = calloc((size_t)parts * row, sizeof *begins);
    zc_status status = sums && begins ? ZC_OK : ZC_NO_MEMORY();
    if (status == ZC_OK) {
        for (int i = 0; i < layers; i++)
            sums[i + 1] = sums[i] + (largest > 0 ? ldexp(costs[i], -ilogb(largest)) : 1);
        even_out(sums, layers, parts, sums + row, begins);
        for (int part = parts - 1, end = layers; part >= 0; end -= lengths[part--])
            lengths[part] = end - begins[(size_t)part * row + (size_t)end];
    }
    free(sums);
    free(begins);
    return status;
}

/* The C library unrolls repeats as it compiles, doubles its work for each anchor that is one of several ways, and
 * backtracks without end for back-references. */
static bool is_cheap(const char *pattern) {
    double copies = 1;
    int depth = 0, anchors = 0;
    for (const char *at = pattern; *at; at++) {
        if (*at == '\\' && at[1]) {
            if (isdigit((unsigned char)*++at))
                return false;
            anchors += strchr("bB<>`'", *at) != NULL;
            continue;
        }
        depth += (*at == '(') - (*at == ')' && depth);
        anchors += depth && (*at == '^' || *at == '$');
        if ((*at == '+' || *at == '*') && at > pattern && strchr(")+*?}", at[-1]))
            copies *= 2;
        if (*at == '{') {
            char *end;
            double least = strtod(at + 1, &end);
            copies *= fmax(1, *end == ',' ? fmax(least + 1, strtod(end + 1, NULL)) : least);
        }
    }
    return copies * (double)strlen(pattern) <= LONGEST_PATTERN && copies * anchors <= MOST_ANCHORS;
}

static zc_status count_matches(const char *pattern, const zc_model *model, double *costs) {
    regex_t compiled;
    if (!is_cheap(pattern))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "pipeline.partition has \"%.80s\"; a pattern may have no back-reference, and with its repeats "
                       "unrolled at most %d bytes, and %d word boundaries or anchors in groups",
                       pattern, LONGEST_PATTERN, MOST_ANCHORS);
    if (regcomp(&compiled, pattern, REG_EXTENDED | REG_ICASE | REG_NOSUB) != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "pipeline.partition has \"%.80s\", which is no regular expression", pattern);
    bool any = false;
    for (int i = 0; i < model->unit_count; i++) {
        costs[i] = model->layers[i].described && regexec(&compiled, model->layers[i].spec.type, 0, NULL, 0) == 0;
        any |= costs[i] > 0;
    }
    regfree(&compiled);
    return any ? ZC_OK
               : ZC_FAIL(ZC_ERR_INPUT, "pipeline.partition has \"%.80s\", which matches the type of no layer", pattern);
}

static zc_status find_costs(const char *method, const zc_model *model, double *costs) {
    bool timed = false;
    for (int i = 0; i < model->unit_count; i++)
        timed |= model->layers[i].spec.seconds > 0;
    if (strncasecmp(method, "type:", strlen("type:")) == 0)
        return count_matches(method + strlen("type:"), model, costs);
    if (strcasecmp(method, "time") == 0 && !timed)
        return ZC_FAIL(ZC_ERR_INPUT, "pipeline.partition is time, but no layer has been timed");
    bool by_time = timed && (strcasecmp(method, "time") == 0 || strcasecmp(method, "best") == 0),
         uniform = strcasecmp(method, "uniform") == 0;
    bool counts_frozen = strcasecmp(method, "best") == 0;
    for (int i = 0; i < model->unit_count; i++)
        costs[i] = by_time ? model->layers[i].spec.seconds : uniform;
    for (const zc_tensor *tensor = model->tensors;
         !by_time && !uniform && tensor < model->tensors + model->tensor_count; tensor++)
        costs[tensor->spec.unit] += tensor->spec.frozen && !counts_frozen ? 0 : (double)tensor->count;
    return ZC_OK;
}

static zc_status take_list(const zc_list *balance, int layers, int *lengths) {
    double total = 0;
    for (int part = 0; part < balance->count; part++) {
        lengths[part] = (int)balance->values[part];
        total += lengths[part] == balance->values[part] ? balance->values[part] : NAN;
    }
    if (isnan(total))
        return ZC_FAIL(ZC_ERR_INPUT, "pipeline.balance must have whole numbers of layers");
    return total == layers
               ? ZC_OK
               : ZC_FAIL(ZC_ERR_INPUT, "pipeline.balance covers %.0f layers, but the model has %d", total, layers);
}

static zc_status find_lengths(const zc_pipeline_settings *settings, const zc_model *model, int parts, int *lengths) {
    if (settings->balance.count &&
        (strcasecmp(settings->partition, "manual") == 0 || strcasecmp(settings->partition, "best") == 0))
        return take_list(&settings->balance, model->unit_count, lengths);
    double *costs = calloc((size_t)model->unit_count, sizeof *costs);
    zc_status status = costs ? find_costs(settings->partition, model, costs) : ZC_NO_MEMORY();
    if (status == ZC_OK)
        status = zc_balance(costs, model->unit_count, parts, lengths);
    free(costs);
    return status;
}

static uint64_t for_micro_batch(uint64_t bytes, int64_t samples) {
    return (uint64_t)fmin((double)bytes * (double)samples, 0x1p48);
}

zc_status zc_pipeline_split(const zc_settings *settings, const zc_model *model, zc_pipeline *pipeline) {
    int stages = (int)settings->pipe_stages, count = model->unit_count;
    bool interleaves = settings->pipeline.schedule == ZC_INTERLEAVED && stages > 1;
    *pipeline = (zc_pipeline){stages > 1 ? settings->pipeline.schedule : ZC_ONE_F_ONE_B, stages,
                              interleaves ? (int)settings->pipeline.chunks : 1, count,
                              .layers = calloc((size_t)count, sizeof(zc_pipe_layer))};
    int parts = stages * pipeline->chunks, lengths[ZC_MAX_LAYERS] = {count};
    if (!pipeline->layers)
        return ZC_NO_MEMORY();
    if (stages > 1 && !model->layered)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "pipeline.stages is %d, but the caller has no layers for the engine to run; "
                       "use a PipelineModule, or zc_model_set_layers",
                       stages);
    if (model->layered)
        ZC_TRY(check_counts(count, parts));
    if (parts > 1 || settings->pipeline.balance.count)
        ZC_TRY(find_lengths(&settings->pipeline, model, parts, lengths));
    for (int i = 0, part = 0, end = lengths[0]; i < count; i++) {
        end += i == end ? lengths[++part] : 0;
        const zc_layer_spec *spec = &model->layers[i].spec;
        pipeline->layers[i] =
            (zc_pipe_layer){part, ZC_NOT_RECOMPUTED, for_micro_batch(spec->input_bytes, settings->micro_batch),
                            for_micro_batch(spec->kept_bytes, settings->micro_batch)};
    }
    return ZC_OK;
}
