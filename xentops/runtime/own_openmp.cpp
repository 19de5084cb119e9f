// Send the OpenMP calls of threads.pyx to the runtime that xentops carries.
//
// The dynamic linker would prefer a runtime that is visible to the whole process, as PyTorch's is.
// These definitions are hidden, so the calls are bound to them when threads.pyx is linked.
#include <dlfcn.h>

static void* const runtime = dlopen(XO_OWN_LIBGOMP, RTLD_NOW | RTLD_NOLOAD);

#define FORWARD(Result, name, parameters, arguments)                            \
    static const auto own_##name = (Result(*) parameters)dlsym(runtime, #name); \
    extern "C" Result name parameters { return own_##name arguments; }

FORWARD(void, GOMP_parallel, (void (*body)(void*), void* data, unsigned threads, unsigned flags),
        (body, data, threads, flags))
FORWARD(void, GOMP_barrier, (), ())
FORWARD(int, omp_get_max_threads, (), ())
FORWARD(int, omp_get_num_procs, (), ())
FORWARD(int, omp_get_num_threads, (), ())
FORWARD(int, omp_get_thread_num, (), ())
FORWARD(void, omp_set_num_threads, (int count), (count))
