/* Stands in for NCCL and for NVIDIA's driver. A device's memory is the host's, and a copy goes through a file
 * in $STAND_IN_FOLDER. It keeps the rules that can hang or corrupt a real run: no call blocks, a stream runs its
 * groups in order, a send ends only once it has been received, and memory is touched as late as possible. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7, NOT_READY = 600 };
typedef struct { char internal[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct { UniqueId id; int rank, ranks, error, sent[64], received[64]; } Communicator;
typedef struct { char path[512]; void *memory; size_t bytes; int group, is_send, is_posted, is_done; } Copy;

static Copy copies[4096];
static int count, group, is_in_group;
static Communicator *current;

static int exists(const char *path) { return !access(path, F_OK); }

static void write_whole(const char *path, const void *content, size_t bytes) {
  char partial[600];
  sprintf(partial, "%s.partial", path);
  FILE *file = fopen(partial, "w");
  fwrite(content, 1, bytes, file);
  fclose(file);
  rename(partial, path);
}

static void path_of(char *path, Communicator *of, int from, int to, int number) {
  sprintf(path, "%s/%.32s-%d-%d-%d", getenv("STAND_IN_FOLDER"), of->id.internal, from, to, number);
}

static int have_all_joined(Communicator *communicator) {
  char path[512];
  for (int rank = 0; rank < communicator->ranks; rank++) {
    path_of(path, communicator, rank, rank, -1);
    if (!exists(path)) return 0;
  }
  return 1;
}

int ncclGetVersion(int *version) { return *version = 22800, SUCCESS; }
const char *ncclGetErrorString(int code) { return code == INVALID_USAGE ? "invalid usage" : "invalid argument"; }

int ncclGetUniqueId(UniqueId *id) {
  static int number;
  memset(id, 0, sizeof *id);
  sprintf(id->internal, "%d.%d", getpid(), number++);
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **made, int ranks, UniqueId id, int rank, Config *config) {
  char path[512];
  if (config->magic != 0xcafebeef || config->blocking || rank >= ranks) return INVALID_ARGUMENT;
  *made = current = calloc(1, sizeof(Communicator));
  current->id = id, current->rank = rank, current->ranks = ranks;
  path_of(path, current, rank, rank, -1);
  write_whole(path, "", 0);
  return IN_PROGRESS;
}

int ncclCommGetAsyncError(Communicator *communicator, int *state) {
  *state = communicator->error ? communicator->error : have_all_joined(communicator) ? SUCCESS : IN_PROGRESS;
  return SUCCESS;
}

int ncclCommAbort(Communicator *communicator) { return count = 0, communicator->error = INVALID_USAGE, SUCCESS; }
int ncclGroupStart(void) { return is_in_group = 1, group++, SUCCESS; }
int ncclGroupEnd(void) { return is_in_group = 0, IN_PROGRESS; }

static int enqueue(void *memory, size_t bytes, int type, int peer, Communicator *of, int is_send) {
  if (type || peer < 0 || peer >= of->ranks) return INVALID_ARGUMENT;
  if (!is_in_group || of->error || !have_all_joined(of)) return INVALID_USAGE;
  Copy *copy = &copies[count++];
  *copy = (Copy){.memory = memory, .bytes = bytes, .group = group, .is_send = is_send};
  if (is_send) path_of(copy->path, of, of->rank, peer, of->sent[peer]++);
  else path_of(copy->path, of, peer, of->rank, of->received[peer]++);
  return SUCCESS;
}

int ncclSend(void *memory, size_t n, int type, int peer, Communicator *of, void *stream) {
  return enqueue(memory, n, type, peer, of, 1);
}

int ncclRecv(void *memory, size_t n, int type, int peer, Communicator *of, void *stream) {
  return enqueue(memory, n, type, peer, of, 0);
}

static void advance(Copy *copy) {
  struct stat status;
  if (copy->is_send) {
    if (!copy->is_posted) write_whole(copy->path, copy->memory, copy->bytes);
    copy->is_posted = 1, copy->is_done = !exists(copy->path);
  } else if (!stat(copy->path, &status)) {
    FILE *file = fopen(copy->path, "r");
    if ((size_t)status.st_size != copy->bytes) current->error = INVALID_USAGE;
    else copy->is_done = fread(copy->memory, 1, copy->bytes, file) == copy->bytes;
    if (getenv("STAND_IN_FLIPS_A_BIT") && copy->bytes) *(char *)copy->memory ^= 1;
    fclose(file);
    unlink(copy->path);
  }
}

int cuStreamQuery(void *stream) {
  int unfinished = 0;
  for (int n = 0; n < count && (!unfinished || copies[n].group == unfinished); n++) {
    if (!copies[n].is_done) advance(&copies[n]);
    if (!copies[n].is_done) unfinished = copies[n].group;
  }
  return unfinished ? NOT_READY : (count = 0);
}

int cuInit(unsigned flags) { return SUCCESS; }
int cuDeviceGet(int *device, int number) { return *device = number, SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &count, SUCCESS; }
int cuCtxSetCurrent(void *context) { return context != &count; }
int cuStreamCreate(void **stream, unsigned flags) { return *stream = copies, SUCCESS; }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return !(*address = (uint64_t)malloc(bytes)); }
int cuMemcpyHtoD_v2(uint64_t to, void *from, size_t bytes) { return !memcpy((void *)to, from, bytes); }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t bytes) { return !memcpy(to, (void *)from, bytes); }
