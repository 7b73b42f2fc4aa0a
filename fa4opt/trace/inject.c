/* The CUDA driver loads this into a program through CUDA_INJECTION64_PATH. It watches launches with
   CUPTI's callbacks and changes none. For each chosen one it writes a folder, which
   `captured_launch.py` reads. A launch that goes into a CUDA graph gets a host node on each side, at
   which a replay stops while the launch's memory is copied.

   The few types that it needs are declared here, so that it builds with no CUDA toolkit. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <regex.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { DRIVER_API = 1, RESOURCE = 3, MODULE_LOADED = 6 };
enum { LAUNCH = 307, LAUNCH_PTSZ = 442, LAUNCH_EX = 652, LAUNCH_EX_PTSZ = 653 };
enum { REPLAY = 514, REPLAY_PTSZ = 515, NOT_READY = 600, NON_BLOCKING = 1 };
enum { RANGE_START = 11, RANGE_SIZE = 12 };
enum { COOPERATIVE = 2, CLUSTER = 4, REGISTERS = 4, BUFFER_POINTER = 1, PER_THREAD_STREAM = 2 };
enum { MAX_PARAMETER_BYTES = 32768, MAX_PARAMETERS = 4096, MAX_REGIONS = 256, CHUNK = 1 << 24 };
enum { POLL_US = 50, PATIENCE_S = 10 };

typedef struct {
  int exiting;
  const char *call;
  const void *arguments;
  const int *result;
  const char *symbol;
} Call;
typedef struct {
  void *context, *handle;
  const struct {
    uint32_t id;
    size_t size;
    const char *cubin;
  } *module;
} Resource;
typedef struct {
  unsigned grid[3], block[3], shared;
} Sizes;
typedef struct {
  void *function;
  Sizes sizes;
  void *stream, **parameters, **extra;
} Launch;
typedef struct {
  int id, padding;
  unsigned value[16];
} Attribute;
typedef struct {
  const struct {
    Sizes sizes;
    void *stream;
    const Attribute *attributes;
    unsigned count;
  } *config;
  void *function, **parameters, **extra;
} LaunchEx;

/* All that a launch is, apart from memory. One in a graph is kept for the graph's replays. */
typedef struct {
  void *function;
  int in_graph, settled; /* settled: it was chosen, or one like it was */
  char *symbol;
  Sizes sizes;
  unsigned cluster[3];
  int cooperative;
  size_t count, bytes, *offsets;
  uint64_t *words;
} Kernel;

/* A host node just before or just after a launch in a graph. */
typedef struct {
  Kernel *kernel;
  int after;
} Stop;

typedef struct Blob {
  struct Blob *next;
  size_t size;
  char bytes[];
} Blob;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void *driver;
static const char *home;
static regex_t pattern;
static long to_skip, limit, taken, budget, only_graphs;
static Blob *cubins, *symbols, *chosen;
static long unsettled; /* launches in graphs that may yet be chosen */

/* A host node may not call CUDA. So it waits while the thread that replays the graph does that. */
static _Atomic(Stop *) reached;
static atomic_int watching;
static __thread int watches; /* it is this thread that does */
static _Atomic time_t last_progress;
static void *copy_stream; /* one that does not wait for the stopped graph */

/* The launch that is being captured. Its thread holds the lock from the call's entry to its exit. */
static __thread FILE *report;
static char folder[4096];
static struct {
  uint64_t start;
  size_t size;
} regions[MAX_REGIONS];
static int region_count;
static void *function;

#define NOT_STOPPED "its CUDA graph could not be stopped while its memory was copied"
#define CU(name, types, ...) ((int(*) types)dlsym(driver, #name))(__VA_ARGS__)

static void add(Blob **list, const void *bytes, size_t size) {
  Blob *blob = malloc(sizeof(Blob) + size);
  if (!blob) return;
  *blob = (Blob){*list, size};
  memcpy(blob->bytes, bytes, size);
  *list = blob;
}

static int is_new(Blob **list, const char *text) {
  for (Blob *each = *list; each; each = each->next)
    if (!strcmp(each->bytes, text)) return 0;
  add(list, text, strlen(text) + 1);
  return 1;
}

static FILE *open_file(const char *mode, const char *format, ...) {
  char path[4200];
  va_list rest;
  va_start(rest, format);
  vsnprintf(path, sizeof path, format, rest);
  va_end(rest);
  return fopen(path, mode);
}

static int save(const char *kind, int index, const void *bytes, size_t size) {
  FILE *file = open_file("we", "%s/%d.%s", folder, index, kind);
  if (!file) return 0;
  int whole = fwrite(bytes, 1, size, file) == size;
  return !fclose(file) && whole;
}

/* Adds up a region's 64-bit words, and copies it to `file` if there is one. */
static int read_region(int index, FILE *file, uint64_t *sum) {
  uint64_t *words = malloc(CHUNK);
  int fine = words != NULL;
  for (size_t at = 0, size = regions[index].size; fine && at < size; at += CHUNK) {
    size_t part = size - at < CHUNK ? size - at : CHUNK;
    fine = !CU(cuMemcpyDtoHAsync_v2, (void *, uint64_t, size_t, void *), words,
               regions[index].start + at, part, copy_stream) &&
           !CU(cuStreamSynchronize, (void *), copy_stream);
    last_progress = time(NULL);
    for (size_t word = 0; fine && word < part / 8; word++) *sum += words[word];
    fine = fine && (!file || fwrite(words, 1, part, file) == part);
  }
  free(words);
  return fine;
}

/* The allocation that an address lies in. Where a range is mapped a chunk at a time, as PyTorch's
   expandable segments are, a tensor may run on through all the chunks that follow. */
static int find_region(uint64_t address, uint64_t *start, size_t *size) {
  int (*chunk)(uint64_t *, size_t *, uint64_t) = dlsym(driver, "cuMemGetAddressRange_v2");
  int (*attribute)(void *, int, uint64_t) = dlsym(driver, "cuPointerGetAttribute");
  uint64_t range, next;
  size_t range_size, more;
  if (chunk(start, size, address)) return 0;
  if (attribute(&range, RANGE_START, address) || attribute(&range_size, RANGE_SIZE, address))
    return 1;
  while (*start + *size < range + range_size && !chunk(&next, &more, *start + *size) &&
         next == *start + *size)
    *size += more;
  return 1;
}

/* Saves each allocation that a word of the parameters points into. Returns what went wrong. */
static const char *save_memory(const uint64_t *words, size_t count) {
  const char *too_much = "its parameters point into more memory than a capture takes";
  size_t total = 0;
  region_count = 0;
  for (size_t word = 0; word < count; word++) {
    uint64_t start;
    size_t size;
    if (!find_region(words[word], &start, &size)) continue;
    /* Regions that overlap end at the same address. */
    int index = 0;
    while (index < region_count && regions[index].start + regions[index].size != start + size)
      index++;
    if (index == MAX_REGIONS) return too_much;
    if (index == region_count) regions[region_count++].size = 0;
    if (size <= regions[index].size) continue;
    if ((total += size - regions[index].size) > (size_t)budget) return too_much;
    regions[index].start = start;
    regions[index].size = size;
  }
  for (int index = 0; index < region_count; index++) {
    uint64_t sum = 0;
    FILE *file = open_file("we", "%s/%d.memory", folder, index);
    int fine = file && read_region(index, file, &sum);
    if ((file && fclose(file)) || !fine) return "its memory could not be saved";
  }
  return NULL;
}

/* Copies the parameters, which the program may change as soon as its call returns. */
static void read_parameters(Kernel *kernel, const Launch *launch) {
  static uint64_t words[MAX_PARAMETER_BYTES / 8];
  static size_t offsets[MAX_PARAMETERS];
  const char *packed = NULL;
  for (void **extra = launch->extra; extra && *extra; extra += 2)
    if (*extra == (void *)BUFFER_POINTER) packed = extra[1];
  memset(words, 0, sizeof words);
  size_t offset, size, end = 0, index = 0;
  /* A launch names either a function or a library's kernel, and only one query takes each. */
  int (*describe)(void *, size_t, size_t *, size_t *) = dlsym(driver, "cuFuncGetParamInfo");
  if (describe(launch->function, 0, &offset, &size))
    describe = dlsym(driver, "cuKernelGetParamInfo");
  for (; (packed || launch->parameters) && index < MAX_PARAMETERS &&
         !describe(launch->function, index, &offset, &size) && offset + size <= sizeof words;
       index++, end = offset + size) {
    memcpy((char *)words + offset, packed ? packed + offset : launch->parameters[index], size);
    offsets[index] = offset;
  }
  kernel->count = index, kernel->offsets = offsets;
  kernel->bytes = end, kernel->words = words;
}

/* Returns what went wrong. */
static const char *save_inputs(const Kernel *kernel) {
  const unsigned *grid = kernel->sizes.grid, *block = kernel->sizes.block;
  const unsigned *cluster = kernel->cluster;
  fprintf(report, "{\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared_bytes\": %u", grid[0],
          grid[1], grid[2], block[0], block[1], block[2], kernel->sizes.shared);
  if (kernel->in_graph) fputs(", \"in_graph\": true", report);
  if (kernel->cooperative) return "it is a cooperative launch";
  if (cluster[0])
    fprintf(report, ", \"cluster\": [%u, %u, %u]", cluster[0], cluster[1], cluster[2]);
  fputs(", \"offsets\": [", report);
  for (size_t index = 0; index < kernel->count; index++)
    fprintf(report, "%s%zu", index ? ", " : "", kernel->offsets[index]);
  fputs("]", report);
  function = kernel->function;
  if (!save("parameters", 0, kernel->words, (kernel->bytes + 7) / 8 * 8))
    return "its parameters could not be saved";
  if (!kernel->in_graph && CU(cuCtxSynchronize, (void), ))
    return "earlier work of the program failed";
  return save_memory(kernel->words, kernel->bytes / 8);
}

static void finish(const char *problem) {
  if (problem) fprintf(report, ", \"problem\": \"%s\"", problem);
  fputs("}\n", report);
  fclose(report);
  report = NULL;
  pthread_mutex_unlock(&lock);
}

static int matches(const char *symbol) {
  if (is_new(&symbols, symbol)) {
    FILE *list = open_file("ae", "%s/symbols", home);
    if (list) fprintf(list, "%s\n", symbol), fclose(list);
  }
  return taken < limit && !regexec(&pattern, symbol, 0, NULL, 0);
}

/* Opens the report if this launch is chosen. The lock is then held once more, until `finish`. */
static int choose(Kernel *kernel) {
  if (taken >= limit || kernel->settled || to_skip-- > 0) return 0;
  kernel->settled = 1;
  unsettled -= kernel->in_graph;
  char *key;
  const unsigned *grid = kernel->sizes.grid;
  if (asprintf(&key, "%u %u %u %u %d %s", grid[0], grid[1], grid[2], kernel->sizes.block[0],
               kernel->in_graph, kernel->symbol) < 0)
    return 0;
  int fresh = is_new(&chosen, key);
  free(key);
  if (!fresh) return 0;
  snprintf(folder, sizeof folder, "%s/%d-%03ld", home, getpid(), taken++);
  if (!mkdir(folder, 0700) && save("symbol", 0, kernel->symbol, strlen(kernel->symbol)))
    report = open_file("we", "%s/launch.json", folder);
  return report && !pthread_mutex_lock(&lock);
}

static int is_capturing(void *stream) {
  int capturing = 0;
  return CU(cuStreamIsCapturing, (void *, int *), stream, &capturing) || capturing;
}

static void *copy_of(const void *bytes, size_t size) {
  void *copy = malloc(size + 1);
  return copy ? memcpy(copy, bytes, size) : NULL;
}

static void stop_at(void *stop) {
  Stop *none = NULL;
  last_progress = time(NULL);
  while (watching && !atomic_compare_exchange_strong(&reached, &none, stop))
    none = NULL, usleep(POLL_US);
  while (watching && reached == stop) {
    if (time(NULL) - last_progress > PATIENCE_S) watching = 0; /* rather than hang the program */
    usleep(POLL_US);
  }
}

static void add_stop(Stop stop, void *stream) {
  Stop *kept = copy_of(&stop, sizeof stop);
  if (kept) CU(cuLaunchHostFunc, (void *, void (*)(void *), void *), stream, stop_at, kept);
}

/* The launch that this thread is putting into a graph. */
static __thread Kernel *entering;
static __thread void *entering_stream;

static void enter_graph(Kernel kernel, void *stream) {
  kernel.symbol = strdup(kernel.symbol);
  kernel.offsets = copy_of(kernel.offsets, kernel.count * sizeof(size_t));
  kernel.words = copy_of(kernel.words, (kernel.bytes + 7) / 8 * 8);
  if (!kernel.symbol || !kernel.offsets || !kernel.words) return;
  if (!(entering = copy_of(&kernel, sizeof kernel))) return;
  unsettled++;
  add_stop((Stop){entering, 0}, entering_stream = stream);
}

static void before(unsigned id, const Call *call) {
  Launch launch;
  const Attribute *attributes = NULL;
  unsigned count = 0;
  if (id == LAUNCH || id == LAUNCH_PTSZ) {
    launch = *(const Launch *)call->arguments;
  } else {
    const LaunchEx *ex = call->arguments;
    if (!ex->config) return;
    launch = (Launch){ex->function, ex->config->sizes, ex->config->stream, ex->parameters,
                      ex->extra};
    attributes = ex->config->attributes, count = ex->config->count;
  }
  if (!matches(call->symbol)) return;
  Kernel kernel = {.function = launch.function, .symbol = (char *)call->symbol};
  kernel.sizes = launch.sizes;
  if (!launch.stream && (id == LAUNCH_PTSZ || id == LAUNCH_EX_PTSZ))
    launch.stream = (void *)PER_THREAD_STREAM;
  kernel.in_graph = is_capturing(launch.stream);
  for (const Attribute *each = attributes; each < attributes + count; each++) {
    if (each->id == COOPERATIVE) kernel.cooperative = each->value[0];
    if (each->id == CLUSTER) memcpy(kernel.cluster, each->value, sizeof kernel.cluster);
  }
  if (!kernel.in_graph && (only_graphs || !choose(&kernel))) return;
  read_parameters(&kernel, &launch);
  if (kernel.in_graph) return enter_graph(kernel, launch.stream);
  const char *problem = save_inputs(&kernel);
  if (problem) finish(problem);
}

/* Code is loaded lazily, so only now is the kernel's cubin sure to have been seen. */
static void after(const char *symbol) {
  int index = 0, fine = 1, registers = 0;
  void *resolved;
  if (CU(cuFuncGetAttribute, (int *, int, void *), &registers, REGISTERS, function) &&
      !CU(cuKernelGetFunction, (void **, void *), &resolved, function))
    CU(cuFuncGetAttribute, (int *, int, void *), &registers, REGISTERS, resolved);
  fprintf(report, ", \"registers\": %d", registers);
  for (Blob *each = cubins; each; each = each->next)
    if (memmem(each->bytes, each->size, symbol, strlen(symbol) + 1))
      fine &= save("cubin", index++, each->bytes, each->size);
  fputs(", \"regions\": [", report);
  for (index = 0; index < region_count; index++) {
    uint64_t sum = 0;
    fine &= read_region(index, NULL, &sum);
    fprintf(report, "%s{\"start\": %lu, \"size\": %zu, \"sum_after\": %lu}", index ? ", " : "",
            regions[index].start, regions[index].size, sum);
  }
  fputs("]", report);
  if (copy_stream && !watching) return finish(NOT_STOPPED);
  finish(fine ? NULL : "its code or its results could not be saved");
}

static void start_watching(void) {
  if (taken >= limit || !unsettled || watching || CU(cuCtxSynchronize, (void), )) return;
  watching = !CU(cuStreamCreate, (void **, unsigned), &copy_stream, NON_BLOCKING);
  watches = watching;
}

/* Serves the stops of the graph that this thread has just launched, until the graph ends. */
static void watch(void *stream) {
  Kernel *open = NULL;
  while (watching && (reached || CU(cuStreamQuery, (void *), stream) == NOT_READY)) {
    Stop *stop = reached;
    if (!stop) {
      usleep(POLL_US);
      continue;
    }
    if (stop->after && report && stop->kernel == open) {
      after(open->symbol);
    } else if (!stop->after && !report && choose(stop->kernel)) {
      const char *problem = save_inputs(open = stop->kernel);
      if (problem) finish(problem);
    }
    reached = NULL;
  }
  if (report) finish(NOT_STOPPED);
  watching = watches = 0;
  CU(cuStreamSynchronize, (void *), stream);
  CU(cuStreamDestroy_v2, (void *), copy_stream);
  copy_stream = NULL, reached = NULL;
}

static void on_call(unsigned id, const Call *call) {
  if (id == REPLAY || id == REPLAY_PTSZ) {
    void *stream = ((void *const *)call->arguments)[1];
    if (!stream && id == REPLAY_PTSZ) stream = (void *)PER_THREAD_STREAM;
    if (!call->exiting && !is_capturing(stream)) start_watching();
    if (call->exiting && watches) watch(stream);
  } else if (call->symbol && !call->exiting) {
    if (!report) before(id, call);
  } else if (entering) {
    add_stop((Stop){entering, 1}, entering_stream);
    entering = NULL;
  } else if (call->symbol && report) {
    if (*call->result || CU(cuCtxSynchronize, (void), )) return finish("it failed in the program");
    after(call->symbol);
  }
}

static void notice(void *unused, int domain, unsigned id, const void *data) {
  (void)unused;
  const Resource *loaded = data;
  pthread_mutex_lock(&lock);
  if (domain != RESOURCE)
    on_call(id, data);
  else if (taken < limit || report)
    add(&cubins, loaded->module->cubin, loaded->module->size);
  pthread_mutex_unlock(&lock);
}

static int refuse(const char *reason, const char *detail) {
  FILE *file = open_file("ae", "%s/refusal", home);
  if (file) fprintf(file, "%s%s\n", reason, detail), fclose(file);
  return 1;
}

int InitializeInjection(void) {
  const char *numbers = getenv("FA4OPT_CAPTURE_LIMITS"), *text = getenv("FA4OPT_CAPTURE_PATTERN");
  if (home || !numbers || !text || !(home = getenv("FA4OPT_CAPTURE"))) return 1;
  home = strdup(home);
  sscanf(numbers, "%ld %ld %ld %ld", &to_skip, &limit, &budget, &only_graphs);
  if (regcomp(&pattern, text, REG_EXTENDED | REG_NOSUB))
    return refuse("not a POSIX extended regular expression: ", text);
  void *cupti = dlopen(getenv("FA4OPT_CAPTURE_CUPTI"), RTLD_NOW), *subscriber;
  if (!cupti || !(driver = dlopen("libcuda.so.1", RTLD_NOW))) return refuse("", dlerror());
  int (*subscribe)(void **, void *, void *) = dlsym(cupti, "cuptiSubscribe");
  int (*enable)(uint32_t, void *, int, unsigned) = dlsym(cupti, "cuptiEnableCallback");
  if (subscribe(&subscriber, notice, NULL))
    return refuse("CUPTI takes one subscriber, and refused this one. ", "Is a profiler running?");
  const unsigned calls[] = {LAUNCH, LAUNCH_PTSZ, LAUNCH_EX, LAUNCH_EX_PTSZ, REPLAY, REPLAY_PTSZ};
  for (size_t index = 0; index < sizeof calls / sizeof *calls; index++)
    enable(1, subscriber, DRIVER_API, calls[index]);
  enable(1, subscriber, RESOURCE, MODULE_LOADED);
  return 1;
}
