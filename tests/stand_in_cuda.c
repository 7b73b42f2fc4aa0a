/* With DRIVER, just enough of the driver and of CUPTI to call the capturing library; "device" memory
   is the host's. Without it, a program that loads a cubin and launches: `program CUBIN SYMBOL`. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef DRIVER
uint64_t memory[2][8];
static void (*notice)(void *, int, unsigned, const void *);

int cuptiSubscribe(void **handle, void *callback, void *data) { return notice = callback, 0; }
int cuptiEnableCallback(void) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = stream == (void *)9, 0; }
int cuStreamCreate(void **stream) { return *stream = (void *)10, 0; }
int cuStreamDestroy_v2(void) { return 0; }
int cuStreamSynchronize(void) { return 0; }

/* The graph that stream 9 captures. Another thread runs its nodes, as a GPU would. */
static struct { void (*run)(void *); void *data; } nodes[8];
static int node_count;
static _Atomic int running;
static struct { uint64_t *in, *out; int extra; } in_graph;
int cuLaunchHostFunc(void *stream, void (*run)(void *), void *data) {
  return nodes[node_count].run = run, nodes[node_count++].data = data, 0;
}
int cuStreamQuery(void) { return running ? 600 : 0; }
static void run_kernel(void *unused) { *in_graph.out = *in_graph.in + in_graph.extra; }
/* An earlier node sets the kernel's input, and a later one overwrites it and the result. */
static void *run_graph(void *unused) {
  *in_graph.in = 200;
  for (int node = 0; node < node_count; node++) nodes[node].run(nodes[node].data);
  *in_graph.in = *in_graph.out = running = 0;
  return NULL;
}

/* With CHUNKED set, the two halves of memory are chunks of one range of addresses. */
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t address) {
  size_t size = getenv("CHUNKED") ? sizeof memory : sizeof memory[0];
  *value = attribute == 12 ? size : address - (address - (uint64_t)memory) % size;
  return 0;
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
int cuFuncGetAttribute(int *value) { return *value = 40, 0; }
int cuFuncGetParamInfo(void) { return 400; }
int cuKernelGetParamInfo(void *kernel, size_t index, size_t *offset, size_t *size) {
  return *offset = 8 * index, *size = index == 2 ? 4 : 8, index > 2;
}
int cuMemGetAddressRange_v2(uint64_t *start, size_t *size, uint64_t address) {
  size_t index = (address - (uint64_t)memory) / (*size = sizeof memory[0]);
  return index > 1 || !(*start = (uint64_t)memory[index]);
}

void load(const void *cubin, size_t size) {
  struct { uint32_t id; size_t size; const void *cubin; } module = {1, size, cubin};
  notice(NULL, 3, 6, (void *[]){NULL, NULL, &module});
}

/* The kernel sets *out to *in + extra. */
void launch(const char *symbol, unsigned ctas, void *stream, uint64_t *in, uint64_t *out, int extra) {
  struct { int id, padding; unsigned value[16]; } cluster = {4, 0, {2, 1, 1}};
  struct { unsigned sizes[7]; void *stream, *attributes; unsigned count; } config = {
      {ctas, 1, 1, 128, 1, 1, 512}, stream, &cluster, 1};
  void *parameters[] = {&in, &out, &extra}, *arguments[] = {&config, &config, parameters, NULL};
  int result = 0;
  struct { int exiting; const void *name, *arguments, *result, *symbol; } call = {
      0, "", arguments, &result, symbol};
  notice(NULL, 1, 652, &call);
  in_graph.in = in, in_graph.out = out, in_graph.extra = extra;
  stream == (void *)9 ? cuLaunchHostFunc(stream, run_kernel, NULL) : run_kernel(NULL);
  call.exiting = 1;
  notice(NULL, 1, 652, &call);
}

void replay(void) {
  int result = 0;
  struct { int exiting; const void *name, *arguments, *result, *symbol; } call = {
      0, "", (void *[]){(void *)71, NULL}, &result, NULL};
  pthread_t gpu;
  notice(NULL, 1, 514, &call);
  running = 1;
  pthread_create(&gpu, NULL, run_graph, NULL);
  call.exiting = 1;
  notice(NULL, 1, 514, &call);
  pthread_join(gpu, NULL);
}
#else
extern uint64_t memory[2][8];
void replay(void);
void load(const void *, size_t), launch(const char *, unsigned, void *, uint64_t *, uint64_t *, int);

int main(int count, char **words) {
  static char cubin[1 << 22];
  void *injected = dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_NOW);
  ((int (*)(void))dlsym(injected, "InitializeInjection"))();
  load(cubin, fread(cubin, 1, sizeof cubin, fopen(words[1], "r")));
  memory[0][3] = 100;
  launch("fill", 2, NULL, memory[0], memory[0], 0);
  for (int extra = 1; extra <= 3; extra++)
    launch(words[2], 4, NULL, &memory[0][3], &memory[1][1], extra);
  launch(words[2], 6, (void *)9, &memory[0][3], &memory[1][2], 0);
  replay();
  replay();
  printf("the program got %lu\n", memory[1][1]);
  return 7;
}
#endif
