/* Text for people: a growing buffer, sizes and numbers. */
#pragma once

#include "base/printable.h"
#include "base/status.h"

/* Start it at {0}. After a failed allocation it stops growing and `failed` is set. */
typedef struct zc_text {
    char *data;
    size_t length, capacity;
    bool failed;
} zc_text;

void zc_text_append(zc_text *text, const char *bytes, size_t length);
void zc_text_printf(zc_text *text, const char *format, ...) ZC_PRINTF(2, 3);
void zc_text_append_codepoint(zc_text *text, uint32_t codepoint);
/* As a JSON string that cannot steer a terminal either. Malformed UTF-8 becomes U+FFFD. */
void zc_text_append_json(zc_text *text, const char *string);
/* A space, and then the word as a shell reads it back; or all words of this process's command line. */
void zc_text_append_shell_word(zc_text *text, const char *word);
void zc_text_append_own_command(zc_text *text);
/* Never NULL. */
const char *zc_text_string(const zc_text *text);
void zc_text_free(zc_text *text);

typedef struct zc_label {
    char text[32];
} zc_label;
/* "1.5 GiB" */
zc_label zc_bytes_label(uint64_t bytes);
/* The shortest digits that read back as `value`, whatever the caller's locale. */
zc_label zc_number_label(double value);
/* strtod with a decimal point, whatever the caller's locale. */
double zc_parse_number(const char *text, char **end);

/* One line on standard error. */
void zc_log(const char *format, ...) ZC_PRINTF(1, 2);
void zc_log_lines(const char *prefix, const char *lines);
