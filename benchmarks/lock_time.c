/* Preloaded into CPython 3.11 or 3.12, adds up the CPU time that threads spend holding the interpreter lock.
 *
 * A sampling profiler also counts the time for which the holder is preempted, which on few cores is most of it.
 * CPython signals one condition variable whenever it takes the lock, first of all at its start, and another
 * whenever it drops it. A mutex lies between the two. The result is written to the file in LOCK_TIME_FILE.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static char *taken;
static double held; /* guarded by the interpreter lock's own mutex, like `turns` */
static long turns;
static __thread double since;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    if (!real) real = (int (*)(pthread_cond_t *))dlsym(RTLD_NEXT, "pthread_cond_signal");
    if (!taken) taken = (char *)condition;
    if ((char *)condition == taken - sizeof(pthread_mutex_t) - sizeof(pthread_cond_t)) held += now() - since, turns++;
    int result = real(condition);
    if ((char *)condition == taken) since = now();
    return result;
}

__attribute__((destructor)) static void report(void) {
    FILE *file = turns && getenv("LOCK_TIME_FILE") ? fopen(getenv("LOCK_TIME_FILE"), "w") : NULL;
    if (file) fprintf(file, "%f %ld\n", held, turns), fclose(file);
}
