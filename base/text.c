#include "base/text.h"

#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static bool make_room(zc_text *text, size_t more) {
    size_t needed = text->length + more + 1;
    if (!text->failed && needed > text->capacity) {
        char *grown = realloc(text->data, 2 * needed);
        text->failed = !grown;
        if (grown) {
            text->data = grown;
            text->capacity = 2 * needed;
        }
    }
    return !text->failed;
}

void zc_text_append(zc_text *text, const char *bytes, size_t length) {
    if (!make_room(text, length))
        return;
    memcpy(text->data + text->length, bytes, length);
    text->length += length;
    text->data[text->length] = '\0';
}

void zc_text_printf(zc_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *piece = NULL;
    int length = vasprintf(&piece, format, arguments);
    va_end(arguments);
    if (length < 0) {
        text->failed = true;
        return;
    }
    zc_text_append(text, piece, (size_t)length);
    free(piece);
}

void zc_text_append_codepoint(zc_text *text, uint32_t codepoint) {
    utf8proc_uint8_t bytes[4];
    zc_text_append(text, (const char *)bytes, (size_t)utf8proc_encode_char((utf8proc_int32_t)codepoint, bytes));
}

const char *zc_text_string(const zc_text *text) {
    return text->data ? text->data : "";
}

void zc_text_free(zc_text *text) {
    free(text->data);
    *text = (zc_text){0};
}

zc_label zc_bytes_label(uint64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    zc_label label;
    snprintf(label.text, sizeof label.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return label;
}

zc_label zc_number_label(double value) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), previous = uselocale(plain);
    zc_label label;
    if (value == floor(value) && fabs(value) < 1e19) {
        snprintf(label.text, sizeof label.text, "%.0f", value);
    } else {
        for (int digits = 1; digits <= 17; digits++) {
            snprintf(label.text, sizeof label.text, "%.*g", digits, value);
            if (strtod(label.text, NULL) == value)
                break;
        }
    }
    uselocale(previous);
    freelocale(plain);
    return label;
}

double zc_parse_number(const char *text, char **end) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    double value = strtod_l(text, end, plain);
    freelocale(plain);
    return value;
}

void zc_log(const char *format, ...) {
    char line[ZC_ERROR_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    zc_make_printable(line, strlen(line));
    fprintf(stderr, "zerocast: %s\n", line);
}

void zc_log_lines(const char *prefix, const char *lines) {
    for (size_t length; *lines; lines += length + (lines[length] == '\n')) {
        length = strcspn(lines, "\n");
        zc_log("%s%.*s", prefix, (int)length, lines);
    }
}

void zc_text_append_json(zc_text *text, const char *string) {
    zc_text_append(text, "\"", 1);
    for (size_t left = strlen(string), length; left; left -= length, string += length) {
        unsigned char first = (unsigned char)string[0];
        length = zc_utf8_length(string, left);
        if (!length)
            zc_text_printf(text, "\\ufffd");
        else if (first < 0x20 || first == 0x7f || (first == 0xc2 && (unsigned char)string[1] < 0xa0))
            zc_text_printf(text, "\\u%04x", (unsigned char)string[length - 1]);
        else
            zc_text_printf(text, "%s%.*s", first == '"' || first == '\\' ? "\\" : "", (int)length, string);
        length += !length;
    }
    zc_text_append(text, "\"", 1);
}

void zc_text_append_shell_word(zc_text *text, const char *word) {
    bool is_plain =
        *word && !word[strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%")];
    zc_text_printf(text, is_plain ? " " : " '");
    for (; *word; word++)
        zc_text_printf(text, *word == '\'' ? "'\\'%c" : "%c", *word);
    zc_text_printf(text, "%s", is_plain ? "" : "'");
}

void zc_text_append_own_command(zc_text *text) {
    FILE *file = fopen("/proc/self/cmdline", "re");
    char *word = NULL;
    for (size_t room = 0; file && getdelim(&word, &room, '\0', file) > 0;)
        zc_text_append_shell_word(text, word);
    free(word);
    if (file)
        fclose(file);
}
