/* Preloaded into a test's child process, this makes the C library's writes and syncs fail on demand. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/types.h>

static int countdown, code, syncs, lasting, struck;

/* Fail the nth write, or the nth sync, from now; if `keep`, all later ones too. Says if the last fault struck. */
int arm(int nth, int error, int of_syncs, int keep) {
    int before = struck;
    countdown = nth, code = error, syncs = of_syncs, lasting = keep, struck = 0;
    return before;
}

static int fails(int is_sync) {
    if (is_sync != syncs || !((struck && lasting) || (countdown && !--countdown))) return 0;
    errno = code;
    return struck = 1;
}

#define WRAP(type, name, is_sync, parameters, ...) \
    type name parameters { \
        return fails(is_sync) ? -1 : ((type(*) parameters)dlsym(RTLD_NEXT, #name))(__VA_ARGS__); \
    }

WRAP(ssize_t, pwrite, 0, (int fd, const void *data, size_t size, off_t at), fd, data, size, at)
WRAP(ssize_t, pwrite64, 0, (int fd, const void *data, size_t size, off64_t at), fd, data, size, at)
WRAP(int, fsync, 1, (int fd), fd)
WRAP(int, fdatasync, 1, (int fd), fd)
