/* Stands in for libnvidia-ml.so.1. The folder $FAKE_NVML holds its state:
 *   count                 the number of GPUs, each of 24 GiB
 *   capability-N          GPU N's compute capability, such as 89; without it, NVML does not report it
 *   mode-N                GPU N's compute mode: 2 is prohibited, and 3 exclusive-process
 *   bus-N                 GPU N's PCI bus; without it, NVML does not report it
 *   lost-N                if 1, GPU N has fallen off the bus; if 2, calls about it hang
 *   GPU-fake-N.PID        the MiB that a process holds on GPU N, for as long as it lives
 *   GPU-fake-N.0          the MiB that a process in another namespace holds on GPU N
 */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, MAX_HOLDERS = 64 };
static const uint64_t MIB = 1 << 20, TOTAL = 24ull << 30;

typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } Holder;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem; char id[32]; } Pci;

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

static unsigned setting_of(void *device, const char *setting) {
    char name[64];
    snprintf(name, sizeof name, "%s-%u", setting, index_of(device));
    return number_in(name);
}

static int is_lost(void *device) {
    while (setting_of(device, "lost") == 2) usleep(10000);
    return setting_of(device, "lost");
}

static unsigned holders_of(void *device, Holder *holders) {
    unsigned count = 0, gpu, pid;
    DIR *folder = opendir(getenv("FAKE_NVML"));
    if (!folder) return 0;
    for (struct dirent *entry; count < MAX_HOLDERS && (entry = readdir(folder));)
        if (sscanf(entry->d_name, "GPU-fake-%u.%u", &gpu, &pid) == 2 && gpu == index_of(device) &&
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

int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
    unsigned capability = setting_of(device, "capability");
    *major = capability / 10, *minor = capability % 10;
    return capability ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeMode(void *device, unsigned *mode) {
    *mode = setting_of(device, "mode");
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *device, Pci *pci) {
    *pci = (Pci){.bus = setting_of(device, "bus")};
    return pci->bus ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(void *device, Memory *memory) {
    if (is_lost(device)) return GPU_IS_LOST;
    Holder holders[MAX_HOLDERS];
    uint64_t used = 0;
    for (unsigned count = holders_of(device, holders); count--;) used += holders[count].used;
    *memory = (Memory){memory->version, TOTAL, 0, TOTAL - used, used};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Holder *out) {
    if (is_lost(device)) return GPU_IS_LOST;
    Holder holders[MAX_HOLDERS];
    unsigned room = *count;
    *count = holders_of(device, holders);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = holders[i];
    return SUCCESS;
}
