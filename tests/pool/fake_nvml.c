/* Stands in for libnvidia-ml.so.1. The folder $FAKE_NVML holds its state:
 *   count                 the number of cards, each of 24 GiB
 *   GPU-fake-N.PID        the MiB that a process holds on card N, for as long as it lives
 *   GPU-fake-N.0          the MiB that a process out of our sight holds
 */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, MOST_HOLDERS = 64 };
static const uint64_t MIB = 1 << 20, TOTAL = 24ull << 30;

typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } Holder;

static uint64_t number_in(const char *name) {
    char path[4096];
    unsigned long long number = 0;
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%llu", &number) != 1) number = 0;
        fclose(file);
    }
    return number;
}

static unsigned index_of(void *device) { return (uintptr_t)device - 1; }

static unsigned holders_of(void *device, Holder *holders) {
    unsigned count = 0, card, pid;
    DIR *folder = opendir(getenv("FAKE_NVML"));
    if (!folder) return 0;
    for (struct dirent *entry; count < MOST_HOLDERS && (entry = readdir(folder));)
        if (sscanf(entry->d_name, "GPU-fake-%u.%u", &card, &pid) == 2 && card == index_of(device) &&
            (pid == 0 || kill(pid, 0) == 0))
            holders[count++] = (Holder){pid ? pid : INT32_MAX, number_in(entry->d_name) * MIB, ~0u, ~0u};
    closedir(folder);
    return count;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number_in("count");
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(uintptr_t)(index + 1);
    return SUCCESS;
}

int nvmlDeviceGetUUID(void *device, char *text, unsigned size) {
    snprintf(text, size, "GPU-fake-%u", index_of(device));
    return SUCCESS;
}

int nvmlDeviceGetName(void *device, char *text, unsigned size) {
    snprintf(text, size, "Fake card %u", index_of(device));
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *device, Memory *memory) {
    Holder holders[MOST_HOLDERS];
    uint64_t used = 0;
    for (unsigned count = holders_of(device, holders); count--;) used += holders[count].used;
    *memory = (Memory){memory->version, TOTAL, 0, TOTAL - used, used};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Holder *out) {
    Holder holders[MOST_HOLDERS];
    unsigned room = *count;
    *count = holders_of(device, holders);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = holders[i];
    return SUCCESS;
}
