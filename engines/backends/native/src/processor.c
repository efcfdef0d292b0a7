/* What may be asked of a library before it is known that this processor can run the rest of it. */
#include "kernels.h"

#ifdef __AVX512VNNI__
#define HAS_THE_REST                                                                                                   \
    __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")
#elif defined __AVXVNNI__
#define HAS_THE_REST __builtin_cpu_supports("avxvnni")
#else
#define HAS_THE_REST true
#endif

EXPORTED __attribute__((target("no-avx"))) bool taktd_runs_here(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && HAS_THE_REST;
}

/* library.py has the same number. Raise both when the operators or the exported functions change. */
EXPORTED const int taktd_interface_version = 1;
