// Preloaded into orch to give it the refusals of other systems. FAKE_SYSTEM names one of them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is(const char *system) {
    const char *wanted = getenv("FAKE_SYSTEM");
    return wanted && !strcmp(wanted, system);
}

static int is_regular(int fd) {
    struct stat found;
    return !fstat(fd, &found) && S_ISREG(found.st_mode);
}

static int refuse(int error) {
    errno = error;
    return -1;
}

// gVisor does not let a process set RLIMIT_LOCKS.
int setrlimit(__rlimit_resource_t resource, const struct rlimit *limit) {
    return is("gvisor") && resource == RLIMIT_LOCKS ? refuse(EPERM) : REAL(setrlimit)(resource, limit);
}

// NFS locks a file exclusively only if it is open for writing.
int flock(int fd, int operation) {
    int read_only = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY;
    if (is("nfs") && operation & LOCK_EX && is_regular(fd) && read_only) return refuse(EBADF);
    return REAL(flock)(fd, operation);
}

// While the file `over-quota` exists, only what fits in an inode can be written.
ssize_t write(int fd, const void *bytes, size_t count) {
    if (is("quota") && count > 4096 && is_regular(fd) && !access("over-quota", F_OK)) return refuse(EDQUOT);
    return REAL(write)(fd, bytes, count);
}

// Each wait for the disk adds a line to the file `syncs`.
static void count_sync(const char *call) {
    FILE *file = is("counting") ? fopen("syncs", "a") : NULL;
    if (file) {
        fprintf(file, "%s\n", call);
        fclose(file);
    }
}

int fsync(int fd) {
    count_sync("fsync");
    return REAL(fsync)(fd);
}

int syncfs(int fd) {
    count_sync("syncfs");
    return REAL(syncfs)(fd);
}
