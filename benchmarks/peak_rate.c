/* Prints one core's highest rates as JSON, in GOP/s. A multiply-add counts as two.
 *
 * Each loop is nothing but independent multiply-adds on registers, so no kernel can beat it. Without VNNI, the integer
 * one adds its products in 16 bits and never widens them.
 */
#include <stdio.h>
#include <time.h>

enum { PASSES = 2000000, SUMS = 12, TRIES = 20 };

/* `sum` runs over the registers 0 to 11. */
#define LOOP(name, instructions)                                                                                       \
    static void name(void) {                                                                                           \
        long passes = PASSES;                                                                                          \
        __asm__ volatile("vzeroall\n1:\n.irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions                             \
                         "\n.endr\ndec %0\njnz 1b\nvzeroupper"                                                         \
                         : "+r"(passes)                                                                                \
                         :                                                                                             \
                         : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",    \
                           "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                               \
    }

LOOP(floats_256, "vfmadd231ps %%ymm14, %%ymm15, %%ymm\\sum")
LOOP(floats_512, "vfmadd231ps %%zmm14, %%zmm15, %%zmm\\sum")
LOOP(avx2, "vpmaddubsw %%ymm14, %%ymm15, %%ymm13\nvpaddw %%ymm13, %%ymm\\sum, %%ymm\\sum")
LOOP(avx_vnni, "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\sum")
LOOP(avx512_vnni, "vpdpbusd %%zmm14, %%zmm15, %%zmm\\sum")

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double best_rate(void (*loop)(void), int products) {
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double started_s = now_s();
        loop();
        double rate = 2e-9 * products * SUMS * PASSES / (now_s() - started_s);
        if (rate > best) best = rate;
    }
    return best;
}

int main(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    double floats = __builtin_cpu_supports("avx512f") ? best_rate(floats_512, 16) : best_rate(floats_256, 8);
    double integers = __builtin_cpu_supports("avx512vnni") ? best_rate(avx512_vnni, 64)
                      : __builtin_cpu_supports("avxvnni")  ? best_rate(avx_vnni, 32)
                                                           : best_rate(avx2, 32);
    printf("{\"fp32\": %.1f, \"int8\": %.1f}\n", floats, integers);
}
