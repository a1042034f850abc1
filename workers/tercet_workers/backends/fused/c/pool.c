/* Each thread takes items from the front of its own share, so that it streams through memory, and then from
 * the back of the others'. A job ends when its items are done, not when every thread has shown up, so a
 * thread that has lost its core holds up one item at most. Waiting threads spin briefly and then sleep. */
#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum {
    SPIN_NANOSECONDS = 60000,
    SPINS_PER_CLOCK_READING = 32,
    APART = 128 /* bytes, against false sharing */
};

/* A counter that threads can wait on. */
typedef struct {
    atomic_uint count;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    char gap[APART];
} Event;

typedef struct {
    _Atomic uint64_t share; /* The unclaimed items: the first in the low half, the end in the high half. */
    Pool *pool;
    pthread_t handle;
    char gap[APART];
} Thread;

struct Pool {
    Event begun, finished;
    Work *work; /* With `job`, valid for whoever holds an item. */
    const void *job;
    atomic_int unfinished;
    atomic_bool stopping;
    int count;
    char gap[APART];
    Thread threads[];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void event_signal(Event *event) {
    event->count++;
    if (event->sleepers) {
        /* Once the lock is free, every sleeper that missed the new count is waiting on the condition. */
        pthread_mutex_lock(&event->lock);
        pthread_mutex_unlock(&event->lock);
        pthread_cond_broadcast(&event->changed);
    }
}

static void event_wait(Event *event, unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int spin = 0; spin < SPINS_PER_CLOCK_READING; spin++) {
            if (event->count != seen) return;
            relax();
        }
    } while (nanoseconds() < deadline);
    pthread_mutex_lock(&event->lock);
    event->sleepers++;
    while (event->count == seen) pthread_cond_wait(&event->changed, &event->lock);
    event->sleepers--;
    pthread_mutex_unlock(&event->lock);
}

/* An item of the owner's share, or -1 if none is left. */
static int claim(Thread *owner, bool from_front) {
    uint64_t share = owner->share;
    for (;;) {
        int first = (int)(uint32_t)share, end = (int)(share >> 32);
        if (first == end) return -1;
        uint64_t rest = from_front ? share + 1 : share - (1ull << 32);
        if (atomic_compare_exchange_weak(&owner->share, &share, rest)) return from_front ? first : end - 1;
    }
}

static void take_part(Pool *pool, int self) {
    int done = 0;
    for (int turn = 0; turn < pool->count; turn++) {
        Thread *owner = &pool->threads[(self + turn) % pool->count];
        for (int item; (item = claim(owner, turn == 0)) >= 0; done++) pool->work(pool->job, item, self);
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) event_signal(&pool->finished);
}

static void *serve(void *argument) {
    Thread *thread = argument;
    Pool *pool = thread->pool;
    for (unsigned seen = 0;;) {
        event_wait(&pool->begun, seen);
        seen = pool->begun.count;
        if (pool->stopping) return NULL;
        take_part(pool, (int)(thread - pool->threads));
    }
}

void pool_run(Pool *pool, Work *work, const void *job, int items) {
    if (items <= 1 || pool->count == 1) {
        for (int item = 0; item < items; item++) work(job, item, 0);
        return;
    }
    unsigned seen = pool->finished.count;
    pool->work = work;
    pool->job = job;
    pool->unfinished = items;
    for (int i = 0; i < pool->count; i++) {
        uint64_t first = share_start(items, i, pool->count), end = share_start(items, i + 1, pool->count);
        pool->threads[i].share = end << 32 | first;
    }
    event_signal(&pool->begun);
    take_part(pool, 0);
    event_wait(&pool->finished, seen);
}

Pool *pool_start(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(Thread));
    if (!pool) return NULL;
    pool->begun = pool->finished =
        (Event){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

    /* New threads inherit this mask, which leaves signals to Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->count = 1; pool->count < threads; pool->count++) {
        Thread *thread = &pool->threads[pool->count];
        thread->pool = pool;
        if (pthread_create(&thread->handle, NULL, serve, thread)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    if (pool->count == threads) return pool;
    pool_stop(pool);
    return NULL;
}

void pool_stop(Pool *pool) {
    pool->stopping = true;
    event_signal(&pool->begun);
    for (int i = 1; i < pool->count; i++) pthread_join(pool->threads[i].handle, NULL);
    free(pool);
}
