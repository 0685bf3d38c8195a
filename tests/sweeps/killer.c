/* Preloaded into a job, this logs each change that it makes under one directory, and can SIGKILL the
 * job's process group at one of them. Changes happen one at a time across threads and forked ranks,
 * so the log says exactly what the kill left behind. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

static struct {
    pthread_mutex_t lock;
    char root[PATH_MAX], pattern[PATH_MAX], line[2 * PATH_MAX];
    char pause_at[PATH_MAX];
    struct sockaddr_un watcher;
    int log, left, until_pause;
    bool tear, matches;
} *job;

/* Kill after the `count`th event that matches `pattern`; with `tear`, halfway through that write. */
void killer_arm(const char *root, const char *log, const char *pattern, int count, bool tear)
{
    int fd = open(log, O_WRONLY | O_CREAT | O_APPEND, 0600);
    typeof(job) new = mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&new->lock, &shared);
    snprintf(new->root, PATH_MAX, "%s/", root);
    snprintf(new->pattern, PATH_MAX, "%s", pattern);
    new->log = fd, new->left = count, new->tear = tear;
    job = new;
}

/* Before the `count`th event that matches `pattern`, let the watcher of a plain directory copy all so far. */
void killer_pause(const char *socket, const char *pattern, int count)
{
    job->watcher.sun_family = AF_UNIX, job->until_pause = count;
    snprintf(job->watcher.sun_path, sizeof job->watcher.sun_path, "%s", socket);
    snprintf(job->pause_at, PATH_MAX, "%s", pattern);
}

static void await_copies(void)
{
    char answer[4096] = "";
    int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ssize_t size = connect(link, &job->watcher, sizeof job->watcher) ? -1 : send(link, "settle\n", 7, 0);
    while (size > 0 && !strstr(answer, "done"))
        if ((size = recv(link, answer, sizeof answer - 1, 0)) > 0)
            answer[size] = 0;
    if (size <= 0)
        _exit(3);
    shutdown(link, SHUT_RDWR);
}

/* Whether this is an event. If so, it holds the lock until `end`. */
static bool begin(const char *event, int fd, const char *name)
{
    char path[2 * PATH_MAX] = "", link[32];
    if (!job)
        return false;
    if (!name || name[0] != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (readlink(link, path, PATH_MAX) > 0 && name)
            strcat(path, "/");
    }
    strncat(path, name ? name : "", PATH_MAX - 2);
    if (strncmp(path, job->root, strlen(job->root)))
        return false;
    pthread_mutex_lock(&job->lock);
    snprintf(job->line, sizeof job->line, "%s %s", event, path + strlen(job->root));
    job->matches = !fnmatch(job->pattern, job->line, 0);
    if (job->until_pause && !fnmatch(job->pause_at, job->line, 0) && --job->until_pause == 0)
        await_copies();
    return true;
}

static bool tearing(void) { return job->matches && job->left == 1 && job->tear; }

static void end(bool happened)
{
    int error = errno;
    if (happened) {
        dprintf(job->log, "%s%s\n", tearing() ? "torn " : "", job->line);
        if (job->matches && --job->left == 0)
            kill(0, SIGKILL);
    }
    pthread_mutex_unlock(&job->lock);
    errno = error;
}

static bool writable(int fd) { return job && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY; }

#define WRAP(type, name, parameters, is_event, before, ...)                                          \
    type name parameters                                                                             \
    {                                                                                                \
        static typeof(name) *real;                                                                   \
        real = real ? real : dlsym(RTLD_NEXT, #name);                                                \
        bool event = is_event;                                                                       \
        before;                                                                                      \
        type result = real(__VA_ARGS__);                                                             \
        if (event)                                                                                   \
            end(_Generic(result, FILE *: result != 0, default: (long)result >= 0));                  \
        return result;                                                                               \
    }
#define CALL(name, parameters, is_event, ...) WRAP(int, name, parameters, is_event, , __VA_ARGS__)
#define WRITE(name, parameters, halve, ...)                                                          \
    WRAP(ssize_t, name, parameters, begin("write", fd, NULL), if (event && tearing()) halve, __VA_ARGS__)
#define OPEN(name, parameters, at, ...)                                                              \
    WRAP(int, name, parameters, (flags & O_ACCMODE) != O_RDONLY && begin("open", at, path),          \
         va_list rest; va_start(rest, flags); int mode = va_arg(rest, int); va_end(rest), __VA_ARGS__)
#define FOPEN(name)                                                                                  \
    WRAP(FILE *, name, (const char *path, const char *how), how[0] != 'r' && begin("open", -1, path), , path, how)

OPEN(open, (const char *path, int flags, ...), -1, path, flags, mode)
OPEN(open64, (const char *path, int flags, ...), -1, path, flags, mode)
OPEN(openat, (int at, const char *path, int flags, ...), at, at, path, flags, mode)
OPEN(openat64, (int at, const char *path, int flags, ...), at, at, path, flags, mode)
FOPEN(fopen)
FOPEN(fopen64)
CALL(close, (int fd), writable(fd) && begin("close", fd, NULL), fd)
CALL(fclose, (FILE *file), writable(fileno(file)) && begin("close", fileno(file), NULL), file)
CALL(ftruncate, (int fd, off_t size), begin("truncate", fd, NULL), fd, size)
CALL(ftruncate64, (int fd, off64_t size), begin("truncate", fd, NULL), fd, size)
CALL(mkdir, (const char *path, mode_t mode), begin("mkdir", -1, path), path, mode)
CALL(rmdir, (const char *path), begin("remove", -1, path), path)
CALL(unlink, (const char *path), begin("remove", -1, path), path)
CALL(unlinkat, (int at, const char *path, int flags), begin("remove", at, path), at, path, flags)
CALL(symlink, (const char *target, const char *path), begin("symlink", -1, path), target, path)
CALL(rename, (const char *old, const char *path), begin("rename", -1, path), old, path)
CALL(renameat, (int from, const char *old, int at, const char *path), begin("rename", at, path), from, old, at, path)
CALL(chmod, (const char *path, mode_t mode), begin("chmod", -1, path), path, mode)
CALL(utimensat, (int at, const char *path, const struct timespec times[2], int flags),
     begin("utime", at, path), at, path, times, flags)

static size_t half_of(int source, size_t size)
{
    struct stat found;
    fstat(source, &found);
    return ((size_t)found.st_size < size ? (size_t)found.st_size : size) / 2;
}

/* HDF5 ends by writing its superblock twice. The file is whole without the second time. */
static const char *effect(int fd, const void *data, size_t size, off64_t at)
{
    char there[512];
    bool same = size <= sizeof there && pread64(fd, there, size, at) == (ssize_t)size;
    return same && !memcmp(there, data, size) ? "repeat" : "write";
}

#define PWRITE(name, offset)                                                                         \
    WRAP(ssize_t, name, (int fd, const void *data, size_t size, offset at),                          \
         job && begin(effect(fd, data, size, at), fd, NULL), if (event && tearing()) size /= 2, fd, data, size, at)

PWRITE(pwrite, off_t)
PWRITE(pwrite64, off64_t)
WRITE(write, (int fd, const void *data, size_t size), size /= 2, fd, data, size)
WRITE(writev, (int fd, const struct iovec *parts, int count),
      ((struct iovec *)parts)[count - 1].iov_len /= 2, fd, parts, count)
WRAP(ssize_t, sendfile64, (int fd, int source, off64_t *at, size_t size),
     (!at || (size_t)*at < 2 * half_of(source, -1)) && begin("write", fd, NULL),
     if (event && tearing()) size = half_of(source, size), fd, source, at, size)
