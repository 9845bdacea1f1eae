#define NCURSES_WIDECHAR 1
#include <curses.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <unistd.h>

#include "base/machine.h"
#include "cli/cli.h"
#include "cli/top/view.h"

#define PERIOD_S 0.5
#define DOUBT_S 2.0
/* For a first answer, and for any other unless a person is watching. */
#define PATIENCE_S 5.0
#define LONG_PATIENCE_S 30.0

typedef struct watch {
    zc_feed feed;
    bool json, has_unicode;
    int64_t count;
    SCREEN *screen;
} watch;

static void open_screen(watch *w) {
    static const short colours[ZC_INK_COUNT] = {
        [ZC_GREEN] = COLOR_GREEN, COLOR_BLUE, COLOR_CYAN, COLOR_YELLOW, COLOR_RED};
    if (w->json || !isatty(STDOUT_FILENO) || !isatty(STDIN_FILENO) || !(w->screen = newterm(NULL, stdout, stdin)))
        return;
    cbreak();
    noecho();
    nodelay(stdscr, TRUE);
    curs_set(0);
    start_color();
    use_default_colors();
    for (int ink = ZC_GREEN; ink < ZC_INK_COUNT; ink++)
        init_pair((short)ink, colours[ink], -1);
}

static void paint(const zc_canvas *canvas) {
    erase();
    for (int i = 0; i < canvas->rows * canvas->columns; i++) {
        zc_glyph glyph = canvas->glyphs[i];
        cchar_t cell;
        setcchar(&cell, (wchar_t[]){(wchar_t)glyph.code, 0},
                 glyph.ink == ZC_BOLD  ? A_BOLD
                 : glyph.ink == ZC_DIM ? A_DIM
                                       : A_NORMAL,
                 (short)(glyph.ink >= ZC_GREEN ? glyph.ink : 0), NULL);
        if (glyph.code)
            mvadd_wch(i / canvas->columns, i % canvas->columns, &cell);
    }
    refresh();
}

static void spell(const zc_canvas *canvas, zc_text *out) {
    for (int i = 0; i < canvas->rows * canvas->columns; i++) {
        zc_text_append_codepoint(out, canvas->glyphs[i].code ? canvas->glyphs[i].code : ' ');
        zc_text_printf(out, "%s", (i + 1) % canvas->columns ? "" : "\n");
    }
}

static zc_status show(const watch *w, double silence) {
    char warning[80] = "";
    zc_text out = {0};
    zc_canvas canvas = {w->screen ? LINES : 24, w->screen ? COLS : 80, w->has_unicode && w->screen};
    if (!(canvas.glyphs = calloc((size_t)canvas.rows * (size_t)canvas.columns, sizeof *canvas.glyphs)))
        return ZC_NO_MEMORY();
    if (silence > DOUBT_S)
        snprintf(warning, sizeof warning, "rank 0 has not answered for %.0f s; it is stopped, or gone", silence);
    zc_draw_snapshot(&canvas, &w->feed.snapshot.data, warning);
    if (w->screen)
        paint(&canvas);
    else if (w->json)
        zc_append_as_json(&w->feed.snapshot.data, &out);
    else
        spell(&canvas, &out);
    bool written = w->screen || (printf("%s%s", zc_text_string(&out), w->json ? "\n" : "") >= 0 && fflush(stdout) == 0);
    zc_text_free(&out);
    free(canvas.glyphs);
    return written ? ZC_OK : ZC_FAIL(ZC_ERR_SYSTEM, "the output is closed");
}

static zc_status follow(watch *w) {
    zc_feed *feed = &w->feed;
    double began = zc_now(), asked_at = -INFINITY, shown_at = began;
    for (int64_t shown = 0; !feed->has_ended && (!w->count || shown < w->count);) {
        bool is_new;
        double silence = zc_now() - fmax(began, feed->heard_at);
        if (zc_now() - asked_at >= PERIOD_S && (feed->heard_at > asked_at || zc_now() - asked_at > DOUBT_S)) {
            ZC_TRY(shown && silence > DOUBT_S ? zc_feed_follow(feed) : ZC_OK);
            zc_feed_ask(feed);
            asked_at = zc_now();
        }
        ZC_TRY(zc_feed_read(feed, w->screen ? STDIN_FILENO : -1, PERIOD_S / 4, &is_new));
        if (is_new && !shown)
            open_screen(w);
        int key = w->screen ? getch() : ERR;
        if (key == 'q')
            break;
        if (is_new || (w->screen && (key != ERR || zc_now() - shown_at > 2 * PERIOD_S))) {
            ZC_TRY(show(w, is_new ? 0 : silence));
            shown_at = zc_now();
        }
        shown += is_new;
        if (!is_new && !w->screen && silence > (shown ? LONG_PATIENCE_S : PATIENCE_S))
            return ZC_FAIL(ZC_ERR_PEER,
                           "%s does not answer: its job has ended or is stopped, is another user's, or has another key",
                           feed->endpoint);
    }
    return feed->failure.length ? ZC_FAIL(ZC_ERR_PEER, "the job has failed: %s", feed->failure.data) : ZC_OK;
}

int zc_command_top(int argc, char **argv) {
    static const char usage[] = "zerocast top [ENDPOINT] [OPTION]...\n\nexample: zerocast top --json --count 1";
    watch w = {0};
    zc_flag flags[] = {{"--json", "", "prints one snapshot a line", .present = &w.json},
                       {"--count", "N", "ends after so many snapshots", .number = &w.count, 1, INT64_MAX},
                       {NULL}};
    int at = zc_flags_parse(argc, argv, usage, flags, true);
    const char *endpoint = at > 0 && at < argc ? argv[at] : NULL;
    if (endpoint) {
        argv[at] = argv[0];
        at = zc_flags_parse(argc - at, argv + at, usage, flags, false);
    }
    if (at < 0)
        return zc_flags_exit_status(at);
    w.has_unicode = setlocale(LC_CTYPE, "") && strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    bool is_open = zc_feed_open(&w.feed, endpoint) == ZC_OK;
    int status = !is_open ? ZC_EXIT_BAD_INPUT : follow(&w) == ZC_OK ? 0 : ZC_EXIT_FAILED;
    if (w.screen) {
        endwin();
        delscreen(w.screen);
    }
    if (status)
        zc_log_lines("", zc_last_error());
    else if (w.feed.has_ended)
        zc_log("the job has ended");
    zc_feed_close(&w.feed);
    return status;
}
