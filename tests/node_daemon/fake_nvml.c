/* A stand-in for the driver's library, with four cards. The last is in MIG mode.
   The function named by FAKE_NVML_FAILS answers "no permission". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAY_FAIL if (getenv("FAKE_NVML_FAILS") && strstr(__func__, getenv("FAKE_NVML_FAILS"))) return 4
#define MIB (1024ULL * 1024)

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;

int nvmlInitWithFlags(unsigned flags) { MAY_FAIL; return 0; }
int nvmlShutdown(void) { MAY_FAIL; return 0; }
const char *nvmlErrorString(int code) { return "refused"; }
int nvmlDeviceGetCount_v2(unsigned *count) { MAY_FAIL; *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *card) { MAY_FAIL; *card = index + 1; return 0; }
int nvmlDeviceGetUUID(size_t card, char *text, unsigned size) { MAY_FAIL; snprintf(text, size, "GPU-%zu0ab", card - 1); return 0; }
int nvmlDeviceGetName(size_t card, char *text, unsigned size) { MAY_FAIL; snprintf(text, size, "NVIDIA L40S"); return 0; }
int nvmlDeviceGetMigMode(size_t card, unsigned *now, unsigned *pending) { MAY_FAIL; *now = *pending = card == 4; return 0; }
int nvmlDeviceGetMemoryInfo(size_t card, Memory *memory) { MAY_FAIL; memory->total = 46068 * MIB; return 0; }
int nvmlDeviceGetMemoryInfo_v2(size_t card, MemoryV2 *memory) {
  MAY_FAIL;
  memory->total = 46068 * MIB;
  memory->reserved = 600 * MIB;
  return 0;
}
