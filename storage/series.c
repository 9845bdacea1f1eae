#include "storage/series.h"

#include <errno.h>
#include <isa-l/crc.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/machine.h"

/* Protobuf's field numbers, each with its wire type. */
enum {
    EVENT_TIME = 0x09,
    EVENT_STEP = 0x10,
    EVENT_VERSION = 0x1a,
    EVENT_SUMMARY = 0x2a,
    SUMMARY_VALUE = 0x0a,
    VALUE_TAG = 0x0a,
    VALUE_SCALAR = 0x15
};

static void put_varint(zc_text *out, uint64_t value) {
    for (bool more = true; more; value >>= 7) {
        more = value > 0x7f;
        zc_text_append(out, &(char){(char)((value & 0x7f) | (more ? 0x80 : 0))}, 1);
    }
}

static void put_fixed(zc_text *out, unsigned field, const void *value, size_t size) {
    put_varint(out, field);
    zc_text_append(out, value, size);
}

static void put_bytes(zc_text *out, unsigned field, const char *bytes, size_t size) {
    put_varint(out, field);
    put_varint(out, size);
    zc_text_append(out, bytes, size);
}

static void put_nested(zc_text *out, unsigned field, zc_text *inner) {
    put_bytes(out, field, zc_text_string(inner), inner->length);
    out->failed |= inner->failed;
    zc_text_free(inner);
}

static void put_with_checksum(zc_text *out, const char *bytes, size_t size) {
    uint32_t crc = ~crc32_iscsi((unsigned char *)bytes, (int)size, UINT32_MAX);
    uint32_t masked = (crc >> 15 | crc << 17) + 0xa282ead8; /* as TensorFlow's records have it */
    zc_text_append(out, bytes, size);
    zc_text_append(out, (const char *)&masked, sizeof masked);
}

/* Without points, it is the file's first. */
static zc_status append_event(const zc_series *series, uint64_t x, const zc_point *points, size_t count) {
    zc_text event = {0}, summary = {0}, record = {0};
    put_fixed(&event, EVENT_TIME, &(double){zc_calendar_time()}, sizeof(double));
    put_varint(&event, EVENT_STEP);
    put_varint(&event, x);
    for (size_t i = 0; i < count; i++) {
        zc_text value = {0};
        put_bytes(&value, VALUE_TAG, points[i].name, strlen(points[i].name));
        put_fixed(&value, VALUE_SCALAR, &(float){(float)points[i].value}, sizeof(float));
        put_nested(&summary, SUMMARY_VALUE, &value);
    }
    if (points)
        put_nested(&event, EVENT_SUMMARY, &summary);
    else
        put_bytes(&event, EVENT_VERSION, "brain.Event:2", strlen("brain.Event:2"));
    put_with_checksum(&record, (const char *)&(uint64_t){event.length}, sizeof(uint64_t));
    put_with_checksum(&record, zc_text_string(&event), event.length);
    zc_status status =
        event.failed || record.failed ? ZC_NO_MEMORY() : zc_file_append(series->file.text, record.data, record.length);
    zc_text_free(&event);
    zc_text_free(&record);
    return status;
}

static zc_status append_row(const zc_series *series, uint64_t x, const zc_point *point) {
    char name[NAME_MAX], row[2 * NAME_MAX] = "";
    snprintf(name, sizeof name, "%s.csv", point->name);
    for (char *slash; (slash = strchr(name, '/'));)
        *slash = '_';
    zc_path path = zc_path_join(series->folder.text, name);
    if (access(path.text, F_OK) != 0)
        snprintf(row, sizeof row, "step,%s\n", strrchr(point->name, '/') + 1);
    snprintf(row + strlen(row), sizeof row - strlen(row), "%llu,%s\n", (unsigned long long)x,
             zc_number_label(point->value).text);
    return zc_file_append(path.text, row, strlen(row));
}

zc_status zc_series_append(const zc_series *series, uint64_t x, const zc_point *points, size_t count) {
    if (series->file.text[0])
        return append_event(series, x, points, count);
    for (size_t i = 0; i < count; i++)
        ZC_TRY(append_row(series, x, &points[i]));
    return ZC_OK;
}

zc_status zc_series_open(const char *folder, const char *job, bool for_tensorboard, zc_series *series) {
    char name[NAME_MAX];
    *series = (zc_series){zc_path_join(*folder ? folder : for_tensorboard ? "runs" : "csv_monitor", job)};
    ZC_TRY(zc_folder_make(series->folder.text));
    if (access(series->folder.text, W_OK) != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write to %s: %s", series->folder.text, strerror(errno));
    if (!for_tensorboard)
        return ZC_OK;
    snprintf(name, sizeof name, "events.out.tfevents.%.0f.%016llx", 1000 * zc_calendar_time(),
             (unsigned long long)zc_random());
    series->file = zc_path_join(series->folder.text, name);
    return append_event(series, 0, NULL, 0);
}
