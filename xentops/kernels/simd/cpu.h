// What the CPU offers, and which CPUs threads run on. Built for the baseline.
#pragma once
#if defined(__x86_64__)
#include <cpuid.h>

static inline bool cpu_has_avx2() {
    unsigned a, b, features, d;  // older compilers have no name for F16C in the builtin
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &features, &d) && (features & bit_F16C);
}
static inline bool cpu_has_avx512() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           cpu_has_avx2();
}
#else
static inline bool cpu_has_avx2() { return false; }
static inline bool cpu_has_avx512() { return false; }
#endif

#if defined(__linux__)
#include <sched.h>

static inline int current_cpu() { return sched_getcpu(); }
// Just after a matrix product, BLAS's idle threads spin on every other CPU, so Linux wakes a
// worker on its caller's. They yield to a worker that moves in; its affinity ends up unchanged.
static inline void leave_cpu(int cpu) {
    cpu_set_t allowed;
    if (cpu < 0 || current_cpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others)) return;
    sched_setaffinity(0, sizeof allowed, &allowed);
}

static thread_local cpu_set_t saved_affinity;
static inline bool save_affinity() {
    return !sched_getaffinity(0, sizeof saved_affinity, &saved_affinity);
}
static inline void restore_affinity() {
    sched_setaffinity(0, sizeof saved_affinity, &saved_affinity);
}
#else
static inline bool save_affinity() { return false; }
static inline void restore_affinity() {}
static inline int current_cpu() { return -1; }
static inline void leave_cpu(int) {}
#endif

static thread_local int team_size = 1;

#if defined(_OPENMP)
#include <omp.h>
enum { HAS_OPENMP = 1 };
#else
enum { HAS_OPENMP = 0 };
static inline int omp_get_max_threads() { return 1; }
static inline int omp_get_num_procs() { return 1; }
static inline void omp_set_num_threads(int) {}
#endif

static inline int usable_cpus() {
#if defined(__linux__) && defined(KMP_VERSION_MAJOR)
    // Clang's runtime counts them once, and would miss a later change of affinity.
    cpu_set_t allowed;
    if (!omp_get_proc_bind() && !sched_getaffinity(0, sizeof allowed, &allowed))
        return CPU_COUNT(&allowed);
#endif
    return omp_get_num_procs();
}
