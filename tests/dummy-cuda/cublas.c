// A stand-in for cuBLAS beside the stand-in driver: it counts products and computes none.
#include <stdio.h>

static long products;

__attribute__((destructor)) static void report(void) {
  fprintf(stderr, "dummy cuBLAS: %ld products\n", products);
}

int cublasCreate_v2(void **handle) {
  *handle = &products;
  return 0;
}

int cublasGetProperty(int which, int *value) {
  *value = which == 0 ? 13 : 0;
  return 0;
}

int cublasSetStream_v2() { return 0; }
int cublasSetMathMode() { return 0; }

int cublasGemmStridedBatchedEx() {
  products++;
  return 0;
}
