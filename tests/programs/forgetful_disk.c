/* Preloaded, it records in the folder $DURABLE what a power cut would leave: under its inode's number, a file's
 * contents and a folder's names as of their last fsync. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static void record_names(const char *source, int out) {
    DIR *listing = opendir(source);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            dprintf(out, "%llu %s %s\n", (unsigned long long)entry->d_ino, entry->d_type == DT_DIR ? "folder" : "file",
                    entry->d_name);
    if (listing)
        closedir(listing);
}

static void record_contents(const char *source, int out) {
    int in = open(source, O_RDONLY | O_CLOEXEC);
    while (sendfile(out, in, NULL, INT_MAX) > 0) {
    }
    close(in);
}

int fsync(int fd) {
    struct stat facts;
    char source[64], record[PATH_MAX], part[PATH_MAX];
    if (fstat(fd, &facts) != 0)
        return -1;
    snprintf(source, sizeof source, "/proc/self/fd/%d", fd);
    snprintf(record, sizeof record, "%s/%s-%llu", getenv("DURABLE"), S_ISDIR(facts.st_mode) ? "folder" : "file",
             (unsigned long long)facts.st_ino);
    snprintf(part, sizeof part, "%s/part-%d", getenv("DURABLE"), (int)gettid());
    int out = open(part, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
    (S_ISDIR(facts.st_mode) ? record_names : record_contents)(source, out);
    close(out);
    return rename(part, record);
}
