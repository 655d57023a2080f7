// Stands in for NVRTC and for cuBLAS in this crate's tests. It is compiled with MAJOR and MINOR.
// A compilation fails if the include folder has no cuda_bf16.h.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char LOG[] = "error: cannot open source file \"cuda_bf16.h\"";

int cublasGetProperty(int minor, int *value) { return *value = minor ? MINOR : MAJOR, 0; }
int nvrtcVersion(int *major, int *minor) { return *major = MAJOR, *minor = MINOR, 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { return *size = sizeof LOG, 0; }
int nvrtcGetProgramLog(void *program, char *log) { return strcpy(log, LOG), 0; }

int nvrtcCompileProgram(void *program, int count, const char **options) {
  char header[4096];
  snprintf(header, sizeof header, "%s/cuda_bf16.h", strchr(options[1], '=') + 1);
  return access(header, R_OK) ? 6 : 0;
}
