/* Stands in for NVIDIA's library, with four GPUs. A file named for a figure and a GPU, as `ecc-1`, has that figure. */
#include <stdio.h>
#include <stdlib.h>

static long figure(const char *name, long gpu) {
    char path[4096];
    long value = 0;
    snprintf(path, sizeof path, "%s/%s-%ld", getenv("FAKE_GPUS"), name, gpu);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%ld", &value) != 1) value = 0;
        fclose(file);
    }
    return value;
}

#define GPU ((long)((unsigned long)device - HANDLES))
static const unsigned long HANDLES = 1UL << 40; /* a handle that is passed as an int loses this */

int nvmlInit_v2(void) { return figure("init", 0); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 4;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(HANDLES + index);
    return index < 4 ? figure("error", index) : 2;
}

int nvmlDeviceGetName(void *device, char *text, unsigned length) {
    snprintf(text, length, "model %ld", figure("model", GPU));
    return 0;
}

int nvmlDeviceGetUUID(void *device, char *text, unsigned length) {
    snprintf(text, length, "GPU-%ld0ab-cdef", GPU);
    return 0;
}

int nvmlDeviceGetTotalEccErrors(void *device, int type, int counter, unsigned long long *count) {
    *count = type == 1 && counter == 0 ? figure("ecc", GPU) : rand();
    return figure("consumer", GPU) ? 3 : 0;
}

int nvmlDeviceGetRemappedRows(void *device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    if (figure("volta", GPU) || figure("consumer", GPU)) return 3;
    *corrected = *uncorrected = 2;
    *pending = figure("pending", GPU);
    *failed = figure("failed", GPU);
    return 0;
}

int nvmlDeviceGetRetiredPagesPendingStatus(void *device, int *pending) {
    if (!figure("volta", GPU)) return 3;
    *pending = figure("pending", GPU);
    return 0;
}
