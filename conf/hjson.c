/* Hjson as DeepSpeed reads it, and the Python spellings that people paste in: True, False, None and tuples. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "conf/value.h"

typedef struct parser {
    const char *name, *at;
    const char *counted; /* `line` and `column` are those of this byte */
    int line, column, values;
    const zc_value *last_bare;
} parser;

static void locate(parser *p) {
    for (; p->counted < p->at; p->counted++) {
        bool ends_line = *p->counted == '\n' || (*p->counted == '\r' && p->counted[1] != '\n');
        p->line += ends_line;
        p->column = ends_line ? 1 : p->column + ((*p->counted & 0xc0) != 0x80);
    }
}

static zc_status refuse(parser *p, const char *cause) {
    locate(p);
    return ZC_FAIL(ZC_ERR_INPUT, "%s:%d:%d: %s", p->name, p->line, p->column, cause);
}

static bool starts(const char *at, const char *prefix) {
    return strncmp(at, prefix, strlen(prefix)) == 0;
}

static bool starts_comment(const char *at) {
    return *at == '#' || starts(at, "//") || starts(at, "/*");
}

/* No-break spaces come with text that was copied from a web page. */
static const char *skip_blanks(const char *at, const char *blanks) {
    for (at += strspn(at, blanks); starts(at, "\xc2\xa0"); at += strspn(at, blanks))
        at += 2;
    return at;
}

static zc_status skip_space(parser *p) {
    for (;;) {
        p->at = skip_blanks(p->at, " \t\r\n");
        if (!starts_comment(p->at))
            break;
        const char *end = starts(p->at, "/*") ? strstr(p->at + 2, "*/") : p->at + strcspn(p->at, "\r\n");
        if (!end)
            return refuse(p, "this comment is never closed");
        p->at = *end == '*' ? end + 2 : end;
    }
    if (starts(p->at, "\xe2\x80\x9c") || starts(p->at, "\xe2\x80\x9d") || starts(p->at, "\xe2\x80\x98"))
        return refuse(p, "this is a typographic quotation mark; use a plain \"");
    if (starts(p->at, "```"))
        return refuse(p, "this is a Markdown fence; remove it");
    if (starts(p->at, "{{") || starts(p->at, "{%"))
        return refuse(p, "this is an unfilled template; put a value in its place");
    return ZC_OK;
}

static bool read_code_unit(parser *p, uint32_t *unit) {
    char digits[5] = "";
    if (!starts(p->at, "\\u") || strspn(p->at + 2, "0123456789abcdefABCDEF") < 4)
        return false;
    memcpy(digits, p->at + 2, 4);
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    p->at += 6;
    return true;
}

static zc_status read_escape(parser *p, zc_text *text) {
    static const char letters[] = "\"'\\/bfnrt", meanings[] = "\"'\\/\b\f\n\r\t";
    const char *letter = p->at[1] ? strchr(letters, p->at[1]) : NULL;
    if (letter) {
        zc_text_append(text, &meanings[letter - letters], 1);
        p->at += 2;
        return ZC_OK;
    }
    uint32_t code, low;
    if (!read_code_unit(p, &code))
        return refuse(p, "this is no escape; write \\\\ for a backslash");
    if ((code & 0xfc00) == 0xd800 && read_code_unit(p, &low) && (low & 0xfc00) == 0xdc00)
        code = 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
    if (code == 0 || (code & ~0x7ffU) == 0xd800)
        return refuse(p, "the escape before this is no character");
    zc_text_append_codepoint(text, code);
    return ZC_OK;
}

static zc_status copy_trimmed(const char *begin, const char *end, char **out) {
    begin += strspn(begin, " \t\r\n");
    while (end > begin && strchr(" \t\r\n", end[-1]))
        end--;
    *out = strndup(begin, end > begin ? (size_t)(end - begin) : 0);
    return *out ? ZC_OK : ZC_NO_MEMORY();
}

static zc_status read_quoted(parser *p, char **out) {
    if (starts(p->at, "'''")) {
        const char *begin = p->at + 3, *end = strstr(begin, "'''");
        if (!end)
            return refuse(p, "this ''' is never closed");
        p->at = end + 3;
        return copy_trimmed(begin, end, out);
    }
    char quote = *p->at++;
    zc_text text = {0};
    zc_status status = ZC_OK;
    while (status == ZC_OK && *p->at != quote) {
        if (!*p->at || *p->at == '\n' || *p->at == '\r')
            status = refuse(p, "the line ends inside quotation marks");
        else if (*p->at == '\\')
            status = read_escape(p, &text);
        else
            zc_text_append(&text, p->at++, 1);
    }
    if (status == ZC_OK) {
        p->at++;
        *out = text.failed ? NULL : strdup(zc_text_string(&text));
        status = *out ? ZC_OK : ZC_NO_MEMORY();
    }
    zc_text_free(&text);
    return status;
}

/* The end of a number or keyword at `at`, or NULL. */
static const char *read_literal(const char *at, zc_value *value) {
    static const char *const words[] = {"false", "true", "null", "False", "True", "None"};
    for (size_t i = 0; i < ZC_COUNT_OF(words); i++) {
        if (starts(at, words[i])) {
            value->kind = i % 3 == 2 ? ZC_VALUE_NULL : ZC_VALUE_BOOL;
            value->number = i % 3 == 1;
            return at + strlen(words[i]);
        }
    }
    char *end;
    value->kind = ZC_VALUE_NUMBER;
    value->number = zc_parse_number(at, &end);
    bool decimal = end > at && end <= at + strspn(at, "0123456789+-.eE");
    return decimal || (starts(at, "Infinity") && end > at) ? end : NULL;
}

static zc_status read_unquoted(parser *p, zc_value *value) {
    if (!*p->at || strchr(",:]}", *p->at))
        return refuse(p, "a value is missing");
    const char *begin = p->at, *end = read_literal(begin, value), *rest = end ? skip_blanks(end, " \t") : NULL;
    if (!rest || (*rest && !strchr(",]})\r\n", *rest) && !starts_comment(rest))) {
        end = begin + strcspn(begin, "\r\n");
        value->kind = ZC_VALUE_TEXT;
        value->bare = true;
        p->last_bare = value;
    }
    p->at = end;
    return copy_trimmed(begin, end, &value->text);
}

static zc_status read_key(parser *p, const zc_value *map, zc_value *member) {
    locate(p);
    if (*p->at == '"' || *p->at == '\'') {
        ZC_TRY(read_quoted(p, &member->key));
    } else {
        const char *begin = p->at;
        p->at += strcspn(p->at, "{}[],: \t\r\n");
        if (p->at == begin)
            return refuse(p, "a key is missing");
        ZC_TRY(copy_trimmed(begin, p->at, &member->key));
    }
    const zc_value *earlier = zc_value_find(map, member->key);
    if (earlier != member)
        return ZC_FAIL(ZC_ERR_INPUT, "%s:%d:%d: the key \"%.200s\" is repeated; it first stands on line %d", p->name,
                       p->line, p->column, member->key, earlier->line);
    ZC_TRY(skip_space(p));
    if (*p->at != ':')
        return refuse(p, "a colon must follow the key");
    p->at++;
    return ZC_OK;
}

static zc_status refuse_unclosed(parser *p, const zc_value *container, char closer) {
    locate(p);
    zc_set_error("%s:%d:%d: the text ends, but the bracket on line %d still lacks its %c", p->name, p->line, p->column,
                 container->line, closer);
    if (p->last_bare && strchr(p->last_bare->text, closer))
        zc_set_error("%s; the value on line %d has no quotation marks, so it runs to the end of its line",
                     zc_last_error(), p->last_bare->line);
    return ZC_ERR_INPUT;
}

static zc_status read_value(parser *p, zc_value *value, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): ZC_MAX_CONFIG_DEPTH bounds it */
static zc_status read_members(parser *p, zc_value *container, char closer, int depth) {
    if (depth > ZC_MAX_CONFIG_DEPTH) {
        refuse(p, "the nesting is deeper than");
        return ZC_FAIL(ZC_ERR_INPUT, "%s %d levels, the limit", zc_last_error(), ZC_MAX_CONFIG_DEPTH);
    }
    for (zc_value **link = &container->first;; link = &(*link)->next) {
        ZC_TRY(skip_space(p));
        if (*p->at == closer)
            break;
        if (!*p->at)
            return refuse_unclosed(p, container, closer);
        if (++p->values > ZC_MAX_CONFIG_VALUES)
            return ZC_FAIL(ZC_ERR_INPUT, "%s has more than %d values, the limit", p->name, ZC_MAX_CONFIG_VALUES);
        *link = calloc(1, sizeof **link);
        if (!*link)
            return ZC_NO_MEMORY();
        if (container->kind == ZC_VALUE_MAP)
            ZC_TRY(read_key(p, container, *link));
        ZC_TRY(read_value(p, *link, depth));
        ZC_TRY(skip_space(p));
        p->at += *p->at == ',';
    }
    p->at += closer != '\0';
    return ZC_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static zc_status read_value(parser *p, zc_value *value, int depth) {
    ZC_TRY(skip_space(p));
    locate(p);
    value->line = p->line;
    value->column = p->column;
    char first = *p->at;
    if (first == '{' || first == '[' || (first == '(' && isdigit((unsigned char)p->at[1]))) {
        p->at++;
        value->kind = first == '{' ? ZC_VALUE_MAP : ZC_VALUE_LIST;
        return read_members(p, value, (char)(first == '(' ? ')' : first + ('}' - '{')), depth + 1);
    }
    if (first != '"' && first != '\'')
        return read_unquoted(p, value);
    value->kind = ZC_VALUE_TEXT;
    return read_quoted(p, &value->text);
}

static zc_status expect_end(parser *p) {
    ZC_TRY(skip_space(p));
    return *p->at ? refuse(p, "there is more text after the closing bracket") : ZC_OK;
}

static zc_status read_document(parser *p, zc_value *root) {
    ZC_TRY(skip_space(p));
    if (!*p->at)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is empty; write {} for a config that takes every default", p->name);
    if (*p->at == '[')
        return refuse(p, "a config is an object in { }, not a list");
    root->kind = ZC_VALUE_MAP;
    ZC_TRY(*p->at == '{' ? read_value(p, root, 0) : read_members(p, root, '\0', 1));
    return expect_end(p);
}

static zc_status hand_over(zc_status status, zc_value *value, zc_value **out) {
    if (status == ZC_OK)
        *out = value;
    else
        zc_value_free(value);
    return status;
}

zc_status zc_value_parse(const char *name, const char *bytes, size_t size, zc_value **map) {
    zc_text text = {0};
    zc_value *root = calloc(1, sizeof *root);
    zc_status status = root ? zc_decode_text(name, bytes, size, &text) : ZC_NO_MEMORY();
    parser p = {name, zc_text_string(&text), zc_text_string(&text), .line = 1, .column = 1};
    if (status == ZC_OK)
        status = read_document(&p, root);
    zc_text_free(&text);
    return hand_over(status, root, map);
}

static zc_status read_argument(parser *p, zc_value *value) {
    if (strlen(p->at) > ZC_MAX_CONFIG_BYTES)
        return ZC_FAIL(ZC_ERR_INPUT, "the value of %s is longer than a whole config may be", p->name);
    if (*p->at && strchr("{[(\"'", *p->at)) {
        ZC_TRY(read_value(p, value, 0));
        return expect_end(p);
    }
    const char *end = read_literal(p->at, value);
    if (!end || *end)
        value->kind = ZC_VALUE_TEXT;
    return copy_trimmed(p->at, p->at + strlen(p->at), &value->text);
}

zc_status zc_value_parse_one(const char *name, const char *text, zc_value **out) {
    zc_value *value = calloc(1, sizeof *value);
    if (!value)
        return ZC_NO_MEMORY();
    return hand_over(read_argument(&(parser){name, text, text, .line = 1, .column = 1}, value), value, out);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
void zc_value_free(zc_value *value) {
    while (value) {
        zc_value *next = value->next;
        zc_value_free(value->first);
        free(value->key);
        free(value->text);
        free(value);
        value = next;
    }
}

const zc_value *zc_value_find(const zc_value *map, const char *key) {
    const zc_value *member = map && map->kind == ZC_VALUE_MAP ? map->first : NULL;
    while (member && (!member->key || strcmp(member->key, key) != 0))
        member = member->next;
    return member;
}
