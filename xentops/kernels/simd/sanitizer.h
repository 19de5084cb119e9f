// AddressSanitizer sees a workspace as one allocation. Fences show it where the parts end.
#pragma once
#include <cstddef>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
enum { SANITIZED = 1 };
static inline void fence(void* start, size_t bytes) { __asan_poison_memory_region(start, bytes); }
#else
enum { SANITIZED = 0 };
static inline void fence(void*, size_t) {}
#endif
