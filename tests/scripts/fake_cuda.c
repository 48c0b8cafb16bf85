/* Stands in for CUDA's driver and for NCCL. Of two GPUs only the second has a context. A misuse exits with 99. */
#include <unistd.h>

int sticky, queries, blocks;
char warning[256];
static __thread int mode;
static __thread void *current;

const char *ncclGetLastError(void *comm) { return warning; }

int cuThreadExchangeStreamCaptureMode(int *wanted) {
    int old = mode;
    mode = *wanted;
    *wanted = old;
    return 0;
}

int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = device == 1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (device != 1) _exit(99); /* it would make a context */
    *context = &sticky;
    return 0;
}

int cuStreamQuery(void *stream) {
    if (mode != 2 || current != &sticky || stream != (void *)2) _exit(99); /* it could spoil a capture */
    queries++;
    while (blocks) pause();
    return sticky;
}

int cuGetErrorString(int code, const char **text) {
    *text = code == 710 ? "device-side assert triggered" : code == 700 ? "an illegal memory access was encountered" : 0;
    return *text == 0;
}
