/* Prints the machine's two limits on N threads, as JSON: arithmetic rate and read bandwidth.
 * Built with -march=native. Each figure is the best of several rounds. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));

#ifdef __AVX512BF16__
#define MULTIPLY_ADD(a, sum) _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)a)
#define FLOPS (4 * LANES)
#else
#define MULTIPLY_ADD(a, sum) (sum * a + a)
#define FLOPS (2 * LANES)
#endif

enum { ROUNDS = 12, STEPS = 4000000, SUMS = LANES == 16 ? 24 : 12, MOST_STREAMS = 8, MOST_THREADS = 256 };
static const size_t BYTES = (size_t)1 << 30;

static int threads, streams;
static char *memory;
static volatile float sink = 0.5f;

static void *multiply(void *unused) {
    Floats factor = sink - (Floats){0}, sums[SUMS];
    for (int sum = 0; sum < SUMS; sum++) sums[sum] = factor + (float)sum;
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int sum = 0; sum < SUMS; sum++) sums[sum] = MULTIPLY_ADD(factor, sums[sum]);
    }
    for (int sum = 0; sum < SUMS; sum++) factor += sums[sum];
    return factor[0] == 1 ? NULL : unused;
}

static void *read_share(void *index) {
    size_t length = BYTES / sizeof(Floats) / threads / streams;
    const Floats *share = (const Floats *)memory + (uintptr_t)index * length * streams;
    Floats even = {0}, odd = {0};
    for (size_t at = 0; at + 1 < length; at += 2)
        for (int stream = 0; stream < streams; stream++) {
            even += share[stream * length + at];
            odd += share[stream * length + at + 1];
        }
    return (even + odd)[0] == 1 ? NULL : index;
}

static double best_seconds(void *(*work)(void *)) {
    double best = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        pthread_t workers[MOST_THREADS];
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (intptr_t index = 0; index < threads; index++) pthread_create(&workers[index], NULL, work, (void *)index);
        for (int index = 0; index < threads; index++) pthread_join(workers[index], NULL);
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9;
        if (seconds < best) best = seconds;
    }
    return best;
}

int main(int count, char **arguments) {
    threads = count == 2 ? atoi(arguments[1]) : 0;
    if (threads < 1 || threads > MOST_THREADS || !(memory = aligned_alloc(2 << 20, BYTES))) return 2;
#ifdef MADV_HUGEPAGE
    madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 0x3c, BYTES);
    /* Processors differ in how many streams at once their prefetchers serve best. */
    double reading = 1e9;
    for (streams = 1; streams <= MOST_STREAMS; streams *= 2) {
        double seconds = best_seconds(read_share);
        if (seconds < reading) reading = seconds;
    }
    printf("{\"flops\": %g, \"bytes\": %g}\n", (double)threads * STEPS * SUMS * FLOPS / best_seconds(multiply), BYTES / reading);
    return 0;
}
