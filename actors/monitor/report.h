/* A rank's part of a snapshot: the keys and values of a msgpack map, without the map's head. */
#pragma once

#include "actors/monitor/gauges.h"

enum { ZC_MONITOR_VERSION = 1 };
typedef enum zc_notice_kind { ZC_IS_RUNNING, ZC_IS_SILENT, ZC_IS_LATE, ZC_HAS_FAILED } zc_notice_kind;

size_t zc_report_key_count(void);
void zc_report_pack(zc_gauges *gauges, const zc_figures *figures, zc_text *out);
