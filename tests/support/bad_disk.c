/* Preloaded into ckptfs, this makes reads, writes and fsyncs in its store fail with EIO.
 *
 * A rule is an empty file in the directory $BAD_DISK, so that it holds for every process. Its name is
 * CALL-TARGET, or CALL-TARGET-once for one that is used up. CALL is read, write or fsync. TARGET is the
 * name of a hot file, "hot" for all of them, or "catalog". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static bool has_rule(const char *call, const char *target)
{
    char rule[PATH_MAX];
    snprintf(rule, sizeof rule, "%s/%s-%s", getenv("BAD_DISK"), call, target);
    return !access(rule, F_OK) || !unlink(strcat(rule, "-once"));
}

/* After a failed fsync, Linux takes the pages for written and may drop them. This loses the second half. */
static void lose_pages(const char *path)
{
    struct stat before;
    int fd = open(path, O_WRONLY);
    if (fd >= 0 && !fstat(fd, &before)) {
        fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, before.st_size / 2, before.st_size + 1);
        futimens(fd, (struct timespec[]){before.st_atim, before.st_mtim});
    }
    close(fd);
}

static bool fails(const char *call, int fd)
{
    char link[32], path[PATH_MAX] = "", count[PATH_MAX];
    int before = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0)
        return errno = before, false;
    const char *hot = strstr(path, "/store/hot/");
    if (hot ? !has_rule(call, hot + strlen("/store/hot/")) && !has_rule(call, "hot")
            : !strstr(path, "/store/catalog.db") || !has_rule(call, "catalog"))
        return errno = before, false;
    if (hot && !strcmp(call, "fsync"))
        lose_pages(path);
    snprintf(count, sizeof count, "%s/failures", getenv("BAD_DISK"));
    FILE *failures = fopen(count, "a");
    fprintf(failures, "%s\n", call);
    fclose(failures);
    return errno = EIO, true;
}

#define WRAP(call, fd, type, name, parameters, ...)                          \
    type name parameters                                                     \
    {                                                                        \
        static typeof(name) *real;                                           \
        real = real ? real : dlsym(RTLD_NEXT, #name);                        \
        return fails(call, fd) ? -1 : real(__VA_ARGS__);                     \
    }

WRAP("read", fd, ssize_t, pread64, (int fd, void *to, size_t size, off64_t at), fd, to, size, at)
WRAP("read", fd, ssize_t, preadv64v2, (int fd, const struct iovec *to, int n, off64_t at, int how), fd, to, n, at, how)
WRAP("read", fd, ssize_t, sendfile64, (int to, int fd, off64_t *at, size_t size), to, fd, at, size)
WRAP("write", fd, ssize_t, pwrite64, (int fd, const void *from, size_t size, off64_t at), fd, from, size, at)
WRAP("write", fd, ssize_t, pwritev64v2, (int fd, const struct iovec *from, int n, off64_t at, int how), fd, from, n, at, how)
WRAP("fsync", fd, int, fsync, (int fd), fd)
WRAP("fsync", fd, int, fdatasync, (int fd), fd)
