/* Reads a buffer as fast as it can, for bandwidth.py. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define VECTOR 64
#elif defined(__AVX2__)
#define VECTOR 32
#else
#define VECTOR 16
#endif

enum { LINE = 64, PIECE = 3 << 20, MOST_THREADS = 64 };

typedef uint64_t vec __attribute__((vector_size(VECTOR)));

typedef struct {
    const char *data;
    size_t bytes, ahead;
    int streams;
    atomic_size_t claimed;
    _Atomic uint64_t sum;
} Job;

/* A piece is read from `streams` places at once. With `ahead`, each is prefetched by so many bytes. */
static inline __attribute__((always_inline)) vec read_piece(const char *piece, int streams, size_t ahead) {
    const size_t length = PIECE / streams;
    vec sums[LINE / VECTOR] = {{0}};
    for (const char *at = piece; at < piece + length; at += LINE) {
        for (int s = 0; s < streams; s++) {
            if (ahead) __builtin_prefetch(at + s * length + ahead);
            for (int v = 0; v < LINE / VECTOR; v++) sums[v] += ((const vec *)(at + s * length))[v];
        }
    }
    for (int v = 1; v < LINE / VECTOR; v++) sums[0] += sums[v];
    return sums[0];
}

/* Threads claim pieces, so that none waits for a slower one. */
static void *read_pieces(void *argument) {
    Job *job = argument;
    vec sum = {0};
    for (size_t first; (first = atomic_fetch_add(&job->claimed, PIECE)) + PIECE <= job->bytes;) {
        switch (job->streams) {
        case 1: sum += read_piece(job->data + first, 1, job->ahead); break;
        case 2: sum += read_piece(job->data + first, 2, job->ahead); break;
        case 3: sum += read_piece(job->data + first, 3, job->ahead); break;
        case 4: sum += read_piece(job->data + first, 4, job->ahead); break;
        case 6: sum += read_piece(job->data + first, 6, job->ahead); break;
        case 8: sum += read_piece(job->data + first, 8, job->ahead); break;
        }
    }
    for (int lane = 0; lane < VECTOR / 8; lane++) job->sum += sum[lane];
    return NULL;
}

/* One thread on each CPU. Returns the sum of the 64-bit words, which shows that all of them were read. */
uint64_t read_all(const char *data, size_t bytes, int streams, size_t ahead, const int *cpus, int threads) {
    Job job = {.data = data, .bytes = bytes, .ahead = ahead, .streams = streams};
    pthread_t handles[MOST_THREADS];
    int started = 0;
    for (int i = 0; i < threads && i < MOST_THREADS; i++) {
        cpu_set_t cpu;
        CPU_ZERO(&cpu);
        CPU_SET(cpus[i], &cpu);
        pthread_attr_t settings;
        pthread_attr_init(&settings);
        pthread_attr_setaffinity_np(&settings, sizeof cpu, &cpu);
        started += !pthread_create(&handles[started], &settings, read_pieces, &job);
        pthread_attr_destroy(&settings);
    }
    for (int i = 0; i < started; i++) pthread_join(handles[i], NULL);
    return started == threads ? job.sum : 0;
}
