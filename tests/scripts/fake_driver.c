/* The calls of CUDA's driver that make a stream. A handle is a device's number and the flags, in a tall pointer. */
#include <stdint.h>

#define TALL ((uintptr_t)1 << 40)

static uintptr_t current;

int cuDeviceGet(int *device, int index) { *device = index; return index > 7 ? 101 : 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) { *context = TALL + 16 * device; return 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { return current ? 1 : (current = context, 0); }
int cuCtxPopCurrent_v2(uintptr_t *context) { *context = current; current = 0; return 0; }
int cuStreamCreate(uintptr_t *stream, unsigned flags) { *stream = current + flags; return current ? 0 : 201; }
