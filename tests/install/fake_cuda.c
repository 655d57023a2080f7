// A stand-in for the driver, NVRTC and cuBLAS at once, as far as `orch doctor` asks them.
// FAKE_DRIVER, FAKE_NVRTC and FAKE_CUBLAS are versions, such as 12080. FAKE_INIT is cuInit's
// status, and FAKE_LOG makes a compilation fail with that text.
#include <stdlib.h>
#include <string.h>

static int number(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int part(const char *name, int minor) {
  int version = number(name, 13000);
  return minor ? version % 1000 / 10 : version / 1000;
}
static const char *log_text(void) { return getenv("FAKE_LOG") ? getenv("FAKE_LOG") : ""; }

int cuInit(unsigned flags) { return number("FAKE_INIT", 0); }
int cuDriverGetVersion(int *version) { return *version = number("FAKE_DRIVER", 13000), 0; }
int cublasGetProperty(int minor, int *value) { return *value = part("FAKE_CUBLAS", minor), 0; }

int nvrtcVersion(int *major, int *minor) {
  return *major = part("FAKE_NVRTC", 0), *minor = part("FAKE_NVRTC", 1), 0;
}
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return *log_text() != 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { return *size = strlen(log_text()) + 1, 0; }
int nvrtcGetProgramLog(void *program, char *log) { return strcpy(log, log_text()), 0; }
