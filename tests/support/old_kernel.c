/* Makes a process see a kernel that does not say how other processes ended. See old_kernel.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>

#define PIDFD_OPEN 434
#define IS_PIDFD_GET_INFO(request) (((request) & 0xFFFF) == 0xFF0B)

int ioctl(int fd, unsigned long request, ...) {
    static int (*real)(int, unsigned long, ...);
    if (IS_PIDFD_GET_INFO(request)) return errno = ENOTTY, -1;
    va_list list;
    va_start(list, request);
    void *argument = va_arg(list, void *);
    va_end(list);
    if (!real) real = dlsym(RTLD_NEXT, "ioctl");
    return real(fd, request, argument);
}

long syscall(long number, ...) {
    static long (*real)(long, ...);
    if (number == PIDFD_OPEN && getenv("OLD_KERNEL_NO_PIDFDS")) return errno = ENOSYS, -1;
    long a[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
    va_end(list);
    if (!real) real = dlsym(RTLD_NEXT, "syscall");
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
