// A stand-in for the driver, NVRTC and cuBLAS at once, as far as orch's search for CUDA asks them.
//
// FAKE_DRIVER, FAKE_NVRTC, FAKE_CUBLAS  versions, such as 12080
// FAKE_SM                               the compute capability, such as 89
// FAKE_INIT                             cuInit's status
// FAKE_LOG                              makes a compilation fail with this text
//
// The trainer begins by counting the devices. That call prints the files that cudarc's names lead
// to and the kernel cache, and ends the process with status 42.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int number(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int part(const char *name, int minor) {
  int version = number(name, 13000);
  return minor ? version % 1000 / 10 : version / 1000;
}
static const char *log_text(void) { return getenv("FAKE_LOG") ? getenv("FAKE_LOG") : ""; }

static const char *file_of(const char *name) {
  struct link_map *map;
  void *library = dlopen(name, RTLD_LAZY);
  return library && !dlinfo(library, RTLD_DI_LINKMAP, &map) ? realpath(map->l_name, NULL) : "none";
}

int cuInit(unsigned flags) { return number("FAKE_INIT", 0); }
int cuDriverGetVersion(int *version) { return *version = number("FAKE_DRIVER", 13000), 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int sm = number("FAKE_SM", 89);
  return *value = attribute == 75 ? sm / 10 : sm % 10, 0;
}

int cuDeviceGetCount(int *count) {
  char *headers;
  if (asprintf(&headers, "%s/include", getenv("CUDA_PATH")) < 0) return 1;
  fprintf(stderr, "nvrtc=%s\ncublas=%s\nheaders=%s\nkernels=%s\n", file_of("libnvrtc.so"),
          file_of("libcublas.so"), realpath(headers, NULL), getenv("ORCH_KERNEL_CACHE"));
  _exit(42);
}

int cublasGetProperty(int minor, int *value) { return *value = part("FAKE_CUBLAS", minor), 0; }

int nvrtcVersion(int *major, int *minor) {
  return *major = part("FAKE_NVRTC", 0), *minor = part("FAKE_NVRTC", 1), 0;
}
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return *log_text() != 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { return *size = strlen(log_text()) + 1, 0; }
int nvrtcGetProgramLog(void *program, char *log) { return strcpy(log, log_text()), 0; }
