#include "cli/top/view.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

enum {
    HEAD_ROWS = 3,
    FOOT_ROWS = 3,
    LEAST_CHART_ROWS = 5,
    AXIS_COLUMNS = 9,
    WIDE = 132,
    BRAILLE = 0x2800,
    BLOCKS = 0x2580
};

static const struct phase {
    const char *key, *name;
    char letter;
    zc_ink ink;
} phases[] = {{"forward_s", "forward", 'f', ZC_GREEN},
              {"backward_s", "backward", 'b', ZC_BLUE},
              {"update_s", "update", 'u', ZC_CYAN},
              {"waiting_s", "waiting", '.', ZC_YELLOW}};

static zc_glyph *glyph_at(const zc_canvas *canvas, int row, int column, zc_glyph *outside) {
    return row >= 0 && row < canvas->rows && column >= 0 && column < canvas->columns
               ? &canvas->glyphs[row * canvas->columns + column]
               : outside;
}

static void put(const zc_canvas *canvas, int row, int column, uint32_t code, zc_ink ink) {
    *glyph_at(canvas, row, column, &(zc_glyph){0}) = (zc_glyph){code, ink};
}

/* Returns the next column. Whatever is no printable ASCII becomes one question mark. */
ZC_PRINTF(5, 6) static int write_at(const zc_canvas *canvas, int row, int column, zc_ink ink, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (const unsigned char *byte = (unsigned char *)text; *byte; byte++)
        if ((*byte & 0xc0) != 0x80)
            put(canvas, row, column++, *byte >= ' ' && *byte < 0x7f ? *byte : '?', ink);
    return column;
}

static double figure(const msgpack_object *rank, const char *key) {
    return zc_number(zc_field(rank, key));
}

static zc_label show(double value, int digits) {
    zc_label label = {"-"};
    if (!isnan(value))
        snprintf(label.text, sizeof label.text, "%.*g", digits, value);
    return label;
}

static zc_label show_bytes(double bytes) {
    return bytes > 0 && bytes < 0x1p63 ? zc_bytes_label((uint64_t)bytes) : (zc_label){"-"};
}

/* Over the ranks that know it. */
static double mean_figure(const msgpack_object *ranks, const char *key) {
    double total = 0, count = 0;
    for (size_t i = 0; i < zc_length(ranks); i++) {
        double value = figure(zc_item(ranks, i), key);
        total += isnan(value) ? 0 : value;
        count += !isnan(value);
    }
    return count > 0 ? total / count : NAN;
}

static zc_label show_duration(double seconds) {
    zc_label label = {"-"};
    if (seconds >= 0 && seconds < 1e9)
        snprintf(label.text, sizeof label.text, "%ld:%02ld:%02ld", (long)seconds / 3600, (long)seconds / 60 % 60,
                 (long)seconds % 60);
    return label;
}

static int write_pair(const zc_canvas *canvas, int row, int at, const char *name, zc_label value) {
    return write_at(canvas, row, write_at(canvas, row, at, ZC_DIM, "%s ", name), ZC_BOLD, "%s  ", value.text);
}

static void draw_pace(const zc_canvas *canvas, const msgpack_object *ranks, int row) {
    const msgpack_object *first = zc_item(ranks, 0);
    int at = write_pair(canvas, row, 0, "tokens/s", show(round(mean_figure(ranks, "tokens_s")), 12));
    at = write_pair(canvas, row, at, "MFU %", show(round(1000 * mean_figure(ranks, "mfu")) / 10, 4));
    at = write_pair(canvas, row, at, "time left", show_duration(figure(first, "left_s")));
    write_pair(canvas, row, at, "device memory", show_bytes(figure(first, "device_total")));
}

static void draw_head(const zc_canvas *canvas, const msgpack_object *snapshot) {
    const msgpack_object *ranks = zc_field(snapshot, "ranks"), *first = zc_item(ranks, 0);
    int at = write_at(canvas, 0, 0, ZC_BOLD, "%s", zc_string(zc_field(snapshot, "job")).text);
    at = write_at(canvas, 0, at, ZC_PLAIN, "  %zu rank%s", zc_length(ranks), zc_length(ranks) == 1 ? "" : "s");
    if (!zc_string(zc_field(first, "precision")).text[0])
        return;
    if (figure(first, "recoveries") > 0)
        at = write_at(canvas, 0, at, ZC_YELLOW, "  %.0f recover%s, %.1f%% useful", figure(first, "recoveries"),
                      figure(first, "recoveries") > 1 ? "ies" : "y", 100 * figure(first, "useful_share"));
    at = write_at(canvas, 0, at, ZC_PLAIN, "  ZeRO %.0f  %s", figure(first, "zero_stage"),
                  zc_string(zc_field(first, "precision")).text);
    if (figure(first, "pipe_stages") > 1)
        at = write_at(canvas, 0, at, ZC_PLAIN, "  %.0f stages", figure(first, "pipe_stages"));
    static const char *const offloads[][2] = {{"offload_optimizer", "optimizer"}, {"offload_param", "parameters"}};
    for (size_t i = 0; i < ZC_COUNT_OF(offloads); i++)
        if (strcmp(zc_string(zc_field(first, offloads[i][0])).text, "none") != 0)
            at = write_at(canvas, 0, at, ZC_PLAIN, "  %s on %s", offloads[i][1],
                          zc_string(zc_field(first, offloads[i][0])).text);
    static const struct {
        const char *key, *name;
        int digits;
    } shown[] = {{"step", "step", 12}, {"loss", "loss", 5},        {"grad_norm", "norm", 3},
                 {"lr", "lr", 3},      {"loss_scale", "scale", 8}, {"skipped_steps", "skipped", 12}};
    at = 0;
    for (size_t i = 0; i < ZC_COUNT_OF(shown); i++)
        at = write_pair(canvas, 1, at, shown[i].name, show(figure(first, shown[i].key), shown[i].digits));
    draw_pace(canvas, ranks, 2);
}

/* A character has 2 x 4 dots. */
static void plot(const zc_canvas *canvas, int top, int x, int y) {
    static const uint32_t dots[2][4] = {{0x01, 0x02, 0x04, 0x40}, {0x08, 0x10, 0x20, 0x80}};
    zc_glyph outside = {0}, *glyph = glyph_at(canvas, top + y / 4, AXIS_COLUMNS + x / 2, &outside);
    *glyph = (zc_glyph){canvas->has_unicode ? glyph->code | BRAILLE | dots[x % 2][y % 4] : '*', ZC_GREEN};
}

static double loss_at(const msgpack_object *losses, size_t index) {
    return zc_number(zc_item(zc_item(losses, index), 1));
}

static void draw_chart(const zc_canvas *canvas, const msgpack_object *losses, int top, int rows) {
    size_t count = zc_length(losses);
    double low = INFINITY, high = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        low = fmin(low, loss_at(losses, i));
        high = fmax(high, loss_at(losses, i));
    }
    if (count < 2 || !isfinite(high - low)) {
        write_at(canvas, top + rows / 2, AXIS_COLUMNS, ZC_DIM, "no losses yet");
        return;
    }
    int width = 2 * (canvas->columns - AXIS_COLUMNS), height = 4 * (rows - 1);
    for (int x = 0, last = -1; x < width; x++) {
        double place = (double)x * (double)(count - 1) / width, part = place - floor(place);
        double loss = (1 - part) * loss_at(losses, (size_t)place) + part * loss_at(losses, (size_t)place + 1);
        int y = (int)lround(fmin(1, fmax(0, (high - loss) / (high - low))) * (height - 1));
        for (last = last < 0 ? y : last; last != y; last += last < y ? 1 : -1)
            plot(canvas, top, x, last);
        plot(canvas, top, x, y);
    }
    for (int row = 0; row < rows - 1; row++)
        put(canvas, top + row, AXIS_COLUMNS - 1, canvas->has_unicode ? 0x2502 : '|', ZC_DIM);
    zc_label end = show(zc_number(zc_item(zc_item(losses, count - 1), 0)), 12);
    write_at(canvas, top, 0, ZC_DIM, "%7s", show(high, 3).text);
    write_at(canvas, top + rows - 2, 0, ZC_DIM, "%7s", show(low, 3).text);
    write_at(canvas, top + rows - 1, AXIS_COLUMNS, ZC_DIM, "loss from step %s",
             show(zc_number(zc_item(zc_item(losses, 0), 0)), 12).text);
    write_at(canvas, top + rows - 1, canvas->columns - (int)strlen(end.text), ZC_DIM, "%s", end.text);
}

static uint32_t mark_of(const zc_canvas *canvas, const struct phase *phase) {
    return !canvas->has_unicode ? (uint32_t)phase->letter : phase->letter == '.' ? 0x00b7 : 0x25a0;
}

static void draw_bar(const zc_canvas *canvas, int row, int column, int width, const msgpack_object *rank) {
    double passed = 0;
    for (int i = 0, at = 0; i < (int)ZC_COUNT_OF(phases); i++) {
        passed += figure(rank, phases[i].key) / figure(rank, "step_s");
        for (; at < width && at + 0.5 < passed * width; at++)
            put(canvas, row, column + at, mark_of(canvas, &phases[i]), phases[i].ink);
    }
}

static int bar_width(const zc_canvas *canvas) {
    return canvas->columns >= WIDE ? 24 : canvas->columns >= 100 ? 22 : 14;
}

static bool is_running(const msgpack_object *rank) {
    return strcmp(zc_string(zc_field(rank, "state")).text, "running") == 0;
}

static void draw_rank(const zc_canvas *canvas, int row, const msgpack_object *rank, bool straggles) {
    static const char *const works[] = {"gathers", "reductions", "swaps"};
    const msgpack_object *recent = zc_field(rank, "recent");
    zc_line_of_text call = zc_string(zc_field(rank, "waits_in")), state = zc_string(zc_field(rank, "state"));
    int at = write_at(canvas, row, 0, straggles ? ZC_RED : ZC_PLAIN, "%4.0f %-7s", figure(rank, "rank"),
                      !is_running(rank) ? state.text
                      : straggles       ? "slowest"
                                        : "");
    at = write_at(canvas, row, at, ZC_PLAIN, "%7s %6s  ", show(figure(rank, "rank_loss"), 4).text,
                  show(round(1e4 * figure(rank, "step_s")) / 10, figure(rank, "step_s") < 1 ? 3 : 6).text);
    draw_bar(canvas, row, at, bar_width(canvas), rank);
    at = write_at(canvas, row, at + bar_width(canvas), ZC_PLAIN, "%11s", show_bytes(figure(rank, "device_used")).text);
    for (size_t i = 0; canvas->columns >= WIDE && i < ZC_COUNT_OF(works); i++)
        at = write_at(canvas, row, at, ZC_PLAIN, "%11s", show_bytes(figure(zc_field(rank, works[i]), "bytes")).text);
    if (canvas->columns >= WIDE)
        at = write_at(canvas, row, at, ZC_PLAIN, "%7s", show(round(100 * figure(rank, "idle_share")), 5).text);
    write_at(canvas, row, at, ZC_DIM, "  %s%s", call.text[0] ? "waits in " : "",
             call.text[0] ? call.text : zc_string(zc_item(recent, zc_length(recent) - 1)).text);
}

/* If not all fit, those that need attention come first. */
static void draw_ranks(const zc_canvas *canvas, const msgpack_object *snapshot, int top, int rows) {
    const msgpack_object *ranks = zc_field(snapshot, "ranks");
    size_t count = zc_length(ranks);
    bool all_fit = count <= (size_t)rows;
    int row = 0;
    write_at(canvas, top, 0, ZC_BOLD, "rank%15s%7s  %-*s%11s%s  caller", "loss", "ms", bar_width(canvas),
             "time in a step", "memory", canvas->columns >= WIDE ? "   gathered    reduced    swapped idle %" : "");
    for (int round = all_fit; round < 2; round++) {
        for (size_t i = 0; i < count && row < rows - !all_fit; i++) {
            bool straggles = figure(snapshot, "straggler") == (double)i || !is_running(zc_item(ranks, i));
            if (all_fit || straggles != round)
                draw_rank(canvas, top + ++row, zc_item(ranks, i), straggles);
        }
    }
    if (!all_fit)
        write_at(canvas, top + row + 1, 0, ZC_DIM, "and %zu more", count - (size_t)row);
}

static double tokens_of(const msgpack_object *ranks, size_t expert) {
    double tokens = 0;
    for (size_t i = 0; i < zc_length(ranks); i++)
        tokens += fmax(0, zc_number(zc_item(zc_field(zc_item(ranks, i), "expert_tokens"), expert)));
    return tokens;
}

/* A bar for each expert, as high as its share of the last step's tokens. If not all fit, a bar is the busiest of
 * several. */
static void draw_experts(const zc_canvas *canvas, const msgpack_object *ranks, int row) {
    size_t experts = 0, busiest = 0;
    double most = 0, total = 0;
    for (size_t i = 0; i < zc_length(ranks); i++)
        experts = zc_max(experts, zc_length(zc_field(zc_item(ranks, i), "expert_tokens")));
    for (size_t i = 0; i < experts; i++) {
        double tokens = tokens_of(ranks, i);
        busiest = tokens > most ? i : busiest;
        most = fmax(most, tokens);
        total += tokens;
    }
    if (total <= 0)
        return;
    int at = write_at(canvas, row, 0, ZC_DIM, "expert %zu has ", busiest);
    at = write_at(canvas, row, at, ZC_BOLD, "%.1fx", most * (double)experts / total);
    at = write_at(canvas, row, at, ZC_DIM, " the mean load  ");
    size_t room = canvas->columns > at ? (size_t)(canvas->columns - at) : 1, together = (experts + room - 1) / room;
    for (size_t first = 0; first < experts; first += together) {
        double tokens = 0;
        for (size_t i = first; i < first + together; i++)
            tokens = fmax(tokens, tokens_of(ranks, i));
        uint32_t eighths = (uint32_t)ceil(8 * tokens / most);
        put(canvas, row, at++, !canvas->has_unicode ? '0' + eighths : eighths ? BLOCKS + eighths : 0x00b7, ZC_CYAN);
    }
}

/* The newest comes last, and the first are left out if not all fit. */
static void draw_recoveries(const zc_canvas *canvas, const msgpack_object *snapshot, int top, int rows) {
    const msgpack_object *past = zc_field(snapshot, "recoveries");
    for (int row = 0; row < rows; row++) {
        const msgpack_object *its = zc_item(past, zc_length(past) - (size_t)(rows - row));
        int at = write_at(canvas, top + row, 0, ZC_YELLOW, "after step %.0f, %.0f rank%s went on in %.1f s",
                          figure(its, "step"), figure(its, "ranks"), figure(its, "ranks") > 1 ? "s" : "",
                          figure(its, "lost_s"));
        write_at(canvas, top + row, at, ZC_DIM, ": %s", zc_string(zc_field(its, "cause")).text);
    }
}

static void draw_foot(const zc_canvas *canvas, const char *notice) {
    int top = canvas->rows - FOOT_ROWS, at = 0;
    for (size_t i = 0; i < ZC_COUNT_OF(phases); i++) {
        put(canvas, top, at, mark_of(canvas, &phases[i]), phases[i].ink);
        at = write_at(canvas, top, at + 1, ZC_DIM, " %s  ", phases[i].name);
    }
    write_at(canvas, top, canvas->columns - (int)strlen("q quits"), ZC_DIM, "q quits");
    for (int row = 1; row < FOOT_ROWS; row++)
        write_at(canvas, top + row, (1 - row) * canvas->columns, ZC_YELLOW, "%s", notice);
}

void zc_draw_snapshot(const zc_canvas *canvas, const msgpack_object *snapshot, const char *warning) {
    int room = canvas->rows - HEAD_ROWS - FOOT_ROWS - 2, ranks = (int)zc_length(zc_field(snapshot, "ranks"));
    int recoveries = (int)fmin((double)zc_length(zc_field(snapshot, "recoveries")), fmax(0, floor(room / 4.0)));
    room -= recoveries;
    int listed = (int)fmax(fmin(ranks, room - LEAST_CHART_ROWS), fmin(ranks, 3)), chart = room - listed;
    draw_head(canvas, snapshot);
    draw_experts(canvas, zc_field(snapshot, "ranks"), HEAD_ROWS);
    if (chart > 2)
        draw_chart(canvas, zc_field(snapshot, "losses"), HEAD_ROWS + 1, chart);
    draw_ranks(canvas, snapshot, HEAD_ROWS + 1 + chart, listed);
    draw_recoveries(canvas, snapshot, canvas->rows - FOOT_ROWS - recoveries, recoveries);
    draw_foot(canvas, *warning ? warning : zc_string(zc_field(snapshot, "notice")).text);
}
