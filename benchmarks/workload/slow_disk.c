/* Preloaded, it makes each flush to disk take 5 ms more. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

#define SLOW(name) \
  int name(int file) { \
    usleep(5000); \
    return ((int (*)(int))dlsym(RTLD_NEXT, #name))(file); \
  }

SLOW(fsync)
SLOW(fdatasync)
