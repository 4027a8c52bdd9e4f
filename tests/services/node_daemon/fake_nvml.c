/* A stand-in for the driver's two libraries, with four cards. The last is in MIG mode.

   The function named by FAKE_NVML_FAILS answers FAKE_NVML_ERROR, or else "no permission".
   The folder FAKE_NVML_STATE holds what is on the cards. A file "lost-CARD" takes a card away. Any other is
   "CARD PID MIB PERCENT_BUSY", where -1 MiB means unknown; one named "own-PID" ends with its process.
   A file ".fail-CALL" there makes that checkpoint call fail, and ".calls" lists those that were made. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAY_FAIL \
  if (getenv("FAKE_NVML_FAILS") && strstr(__func__, getenv("FAKE_NVML_FAILS"))) \
    return getenv("FAKE_NVML_ERROR") ? atoi(getenv("FAKE_NVML_ERROR")) : 4
#define MIB (1024ULL * 1024)
#define TOTAL (46068 * MIB)
#define RESERVED (600 * MIB)
#define CONTEXT_MIB 300
#define TOO_SMALL 7
#define LOST 15

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } Use;
typedef struct { int count, lost; unsigned busy; unsigned long long used; Process processes[64]; Use uses[64]; } Card;

static Card look_at(size_t handle) {
  Card card = {0};
  const char *state = getenv("FAKE_NVML_STATE");
  DIR *folder = state ? opendir(state) : NULL;
  for (struct dirent *entry; folder && (entry = readdir(folder));) {
    char path[4096];
    long index, pid, mib, busy;
    if (sscanf(entry->d_name, "lost-%ld", &index) == 1) card.lost |= index + 1 == handle;
    snprintf(path, sizeof path, "%s/%s", state, entry->d_name);
    FILE *file = entry->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (!file) continue;
    int fields = fscanf(file, "%ld %ld %ld %ld", &index, &pid, &mib, &busy);
    fclose(file);
    if (fields < 4 || index + 1 != handle || (!strncmp(entry->d_name, "own-", 4) && kill(pid, 0))) continue;
    card.processes[card.count] = (Process){pid, mib < 0 ? -1ULL : mib * MIB};
    card.uses[card.count++] = (Use){pid, 1, busy};
    card.used += mib < 0 ? 0 : mib * MIB;
    card.busy += busy;
  }
  if (folder) closedir(folder);
  return card;
}

#define LOOK MAY_FAIL; Card card = look_at(handle); if (card.lost) return LOST

int nvmlInitWithFlags(unsigned flags) { MAY_FAIL; return 0; }
int nvmlShutdown(void) { MAY_FAIL; return 0; }
const char *nvmlErrorString(int code) { return "refused"; }
int nvmlDeviceGetCount_v2(unsigned *count) { MAY_FAIL; *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) { MAY_FAIL; *handle = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *handle) { MAY_FAIL; *handle = uuid[4] - '0' + 1; return 0; }
int nvmlDeviceGetUUID(size_t handle, char *text, unsigned size) { MAY_FAIL; snprintf(text, size, "GPU-%zu0ab", handle - 1); return 0; }
int nvmlDeviceGetName(size_t handle, char *text, unsigned size) { MAY_FAIL; snprintf(text, size, "NVIDIA L40S"); return 0; }
int nvmlDeviceGetMigMode(size_t handle, unsigned *now, unsigned *pending) { MAY_FAIL; *now = *pending = handle == 4; return 0; }
int nvmlDeviceGetUtilizationRates(size_t handle, unsigned *rates) { LOOK; rates[0] = card.busy; return 0; }

int nvmlDeviceGetMemoryInfo(size_t handle, Memory *memory) {
  LOOK;
  *memory = (Memory){TOTAL, TOTAL - RESERVED - card.used, RESERVED + card.used};
  return 0;
}

int nvmlDeviceGetMemoryInfo_v2(size_t handle, MemoryV2 *memory) {
  LOOK;
  *memory = (MemoryV2){memory->version, TOTAL, RESERVED, TOTAL - RESERVED - card.used, card.used};
  return 0;
}

static int hand_out(void *to, const void *from, size_t size, unsigned *room, unsigned count) {
  int fits = count == 0 || (to && *room >= count);
  if (fits && count) memcpy(to, from, size * count);
  *room = count;
  return fits ? 0 : TOO_SMALL;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned *count, Process *processes) {
  LOOK;
  return hand_out(processes, card.processes, sizeof(Process), count, card.count);
}

int nvmlDeviceGetProcessUtilization(size_t handle, Use *uses, unsigned *count, unsigned long long since) {
  LOOK;
  return card.count ? hand_out(uses, card.uses, sizeof(Use), count, card.count) : 6;
}

/* libcuda */

static int take(size_t mib) {
  static size_t held;
  char draft[4096], path[4096];
  snprintf(draft, sizeof draft, "%s/.%d", getenv("FAKE_NVML_STATE"), getpid());
  snprintf(path, sizeof path, "%s/own-%d", getenv("FAKE_NVML_STATE"), getpid());
  FILE *file = fopen(draft, "w");
  fprintf(file, "%c %d %zu 0", getenv("CUDA_VISIBLE_DEVICES")[4], getpid(), held += mib);
  fclose(file);
  return rename(draft, path);
}

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) { return take(CONTEXT_MIB); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return take(CONTEXT_MIB); }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }

int cuMemAlloc_v2(void **address, size_t size) {
  *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return take(size / MIB);
}

typedef struct { char text[4096]; } Path;

static Path in_state(const char *name, int pid) {
  Path path;
  snprintf(path.text, sizeof path.text, pid ? "%s/%s-%d" : "%s/%s", getenv("FAKE_NVML_STATE"), name, pid);
  return path;
}

int cuMemAllocManaged(void **address, size_t size, unsigned flags) {
  mkdir(in_state(".dev", 0).text, 0777);
  FILE *device = fopen(in_state(".dev/nvidia-uvm", 0).text, "a+");
  *address = mmap(NULL, size, PROT_READ, MAP_SHARED, fileno(device), 0);
  return fclose(device);
}

/* The states are running, locked and checkpointed. The real calls hang on a process that is stopped. */
int cuCheckpointProcessGetState(int pid, int *state) {
  char path[64], status = 0;
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  FILE *file = fopen(path, "r");
  if (!file || fscanf(file, "%*d (%*[^)]) %c", &status) < 1 || fclose(file) || status == 'T') return 304;
  *state = !access(in_state(".held", pid).text, F_OK) ? 2 : !access(in_state(".locked", pid).text, F_OK);
  return 0;
}

static int may(const char *call, int pid, int needed_state) {
  char failure[64];
  int state;
  FILE *calls = fopen(in_state(".calls", 0).text, "a");
  fprintf(calls, "%s %d\n", call, pid);
  fclose(calls);
  snprintf(failure, sizeof failure, ".fail-%s", call);
  return access(in_state(failure, 0).text, F_OK) && !cuCheckpointProcessGetState(pid, &state) && state == needed_state;
}

int cuCheckpointProcessLock(int pid, unsigned *options) {
  return may("Lock", pid, 0) && options[0] ? fclose(fopen(in_state(".locked", pid).text, "w")) : 401;
}
int cuCheckpointProcessCheckpoint(int pid, void *options) {
  return may("Checkpoint", pid, 1) ? rename(in_state("own", pid).text, in_state(".held", pid).text) : 401;
}
int cuCheckpointProcessRestore(int pid, void *options) {
  return may("Restore", pid, 2) ? rename(in_state(".held", pid).text, in_state("own", pid).text) : 401;
}
int cuCheckpointProcessUnlock(int pid, void *options) {
  return may("Unlock", pid, 1) ? unlink(in_state(".locked", pid).text) : 401;
}
