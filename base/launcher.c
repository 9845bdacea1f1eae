#include "base/launcher.h"

#include <signal.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool write_note(int file, size_t at, const void *bytes, size_t size) {
    return pwrite(file, bytes, size, (off_t)(ZC_RECOVERY_AT + at)) == (ssize_t)size;
}

static bool write_id(int file, size_t table, int slot, uint64_t id) {
    return slot >= 0 && slot < ZC_MAX_LOCAL_RANKS && write_note(file, table + (size_t)slot * sizeof id, &id, sizeof id);
}

zc_launcher_notes zc_launcher_read(int file) {
    zc_launcher_notes notes = {0};
    if (pread(file, &notes, sizeof notes, ZC_RECOVERY_AT) > 0)
        notes.join[ZC_MAX_JOIN - 1] = '\0';
    return notes;
}

void zc_launcher_set_state(int file, zc_job_state state) {
    write_note(file, offsetof(zc_launcher_notes, state), &(uint64_t){state}, sizeof(uint64_t));
}

void zc_launcher_set_vacancy(int file) {
    write_note(file, offsetof(zc_launcher_notes, has_vacancy), &(uint64_t){1}, sizeof(uint64_t));
}

void zc_launcher_set_member(int file, int slot, uint64_t id) {
    write_id(file, offsetof(zc_launcher_notes, members), slot, id);
}

void zc_launcher_set_join(int file, const char join[ZC_MAX_JOIN]) {
    write_note(file, offsetof(zc_launcher_notes, join), join, ZC_MAX_JOIN);
}

void zc_launcher_give_up(int file, int watch, int slot, uint64_t id) {
    if (write_id(file, offsetof(zc_launcher_notes, given_up), slot, id) && watch >= 0)
        syscall(SYS_pidfd_send_signal, watch, SIGCHLD, NULL, 0);
}
