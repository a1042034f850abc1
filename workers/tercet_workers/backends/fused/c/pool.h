/* Threads that share out numbered items of work. */
#pragma once

#include <stdint.h>

typedef struct Pool Pool;
typedef void Work(const void *job, int item, int thread);

/* `threads` counts the caller, which is thread 0. NULL if they cannot be started. */
Pool *pool_start(int threads);
/* Call `work` once for each item below `items`, and return when all are done. One caller at a time. */
void pool_run(Pool *pool, Work *work, const void *job, int items);
void pool_stop(Pool *pool);

/* The first item of a thread's own share. */
static inline int share_start(int items, int thread, int threads) {
    return (int)((int64_t)items * thread / threads);
}
