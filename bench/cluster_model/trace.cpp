#include "bench/cluster_model/trace.hpp"

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace model {

static FILE *file;

void open_trace(const char *path) {
    if (!(file = fopen(path, "w")))
        fail("cannot write %s: %s", path, strerror(errno));
    fputs(R"([{"ph": "M", "name": "thread_name", "pid": 0, "tid": 0, "args": {"name": "the package's calls"}})", file);
}

void trace(int rank, int track, const char *name, Time start, int subject) {
    if (!file || rank != 0)
        return;
    fprintf(file, ",\n{\"ph\": \"X\", \"name\": \"%s\", \"pid\": 0, \"tid\": %d, \"ts\": %.3f, \"dur\": %.3f", name,
            track, seconds(start) * 1e6, seconds(now() - start) * 1e6);
    if (subject >= 0)
        fprintf(file, ", \"args\": {\"of\": %d}", subject);
    fputc('}', file);
}

void close_trace() {
    if (file && (fputs("]\n", file) < 0 || fclose(file) != 0))
        fail("cannot write the trace: %s", strerror(errno));
}

} // namespace model
