/* Draws a snapshot onto a grid of characters. */
#pragma once

#include "cli/top/feed.h"

typedef enum zc_ink { ZC_PLAIN, ZC_BOLD, ZC_DIM, ZC_GREEN, ZC_BLUE, ZC_CYAN, ZC_YELLOW, ZC_RED, ZC_INK_COUNT } zc_ink;

typedef struct zc_glyph {
    uint32_t code; /* 0 is blank */
    zc_ink ink;
} zc_glyph;

typedef struct zc_canvas {
    int rows, columns;
    bool has_unicode;
    zc_glyph *glyphs; /* zeroed */
} zc_canvas;

/* `warning` replaces the job's own notice, unless it is empty. */
void zc_draw_snapshot(const zc_canvas *canvas, const msgpack_object *snapshot, const char *warning);
