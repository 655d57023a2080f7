// Preloaded to make a test's folders look like a cluster's.
//
// FAKE_LOCAL     paths that contain this text are on ext4, and all others on GPFS
// FAKE_NO_FLOCK  flock fails with this errno
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

int statfs64(const char *path, struct statfs64 *found) {
  int (*real)(const char *, struct statfs64 *) = dlsym(RTLD_NEXT, "statfs64");
  int status = real(path, found);
  const char *local = getenv("FAKE_LOCAL");
  if (local) found->f_type = strstr(path, local) ? 0xEF53 : 0x47504653;
  return status;
}

int flock(int file, int operation) {
  int (*real)(int, int) = dlsym(RTLD_NEXT, "flock");
  if (!getenv("FAKE_NO_FLOCK")) return real(file, operation);
  errno = atoi(getenv("FAKE_NO_FLOCK"));
  return -1;
}
