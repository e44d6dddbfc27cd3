// Runs a table of native calls, sharing the long ones among host threads. It knows no op.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum {
    MAX_THREADS = 64,
    STACK_BYTES = 8 << 20,
    CACHE_LINE = 64,
    SPINS = 2000,               // Before a waiting thread yields its core,
    YIELDS = 2000,              // and before it naps.
    NAP_NS = 50 * 1000,
    STINT_NS = 50 * 1000 * 1000,  // Python handles Ctrl-C only between stints.
};

struct step {
    uint32_t (*function)(const void *arguments, uint32_t part, uint32_t parts);
    const void *arguments;
    int64_t parts;   // 0 if any number will do.
    int64_t shared;  // Whether it is worth several threads.
};

#if defined(__x86_64__)
#include <cpuid.h>

static int has_avx_vnni(void) {
    unsigned a, b, c, d;
    __cpuid_count(7, 0, a, b, c, d);
    if (a) __cpuid_count(7, 1, a, b, c, d);
    return a >> 4 & 1;
}
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Linux lends a process the tile registers only if it asks.
static int may_use_amx(void) {
    enum { BF16_TILE_INT8 = 1 << 22 | 3 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    __cpuid_count(7, 0, a, b, c, d);
    return (d & BF16_TILE_INT8) == BF16_TILE_INT8 &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#else
#define may_use_amx() 0
#endif

// A bit for each that the host can run.
int qc_instruction_sets(void) {
    enum { NUMPY = 1, PORTABLE = 2, AVX2 = 4, AVX_VNNI = 8, AVX512 = 16, VNNI = 32, AMX = 64 };
    int sets = NUMPY | PORTABLE;
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
    if (!(HAS("avx2") && HAS("fma") && HAS("bmi2"))) return sets; // Every such processor has F16C.
    sets |= AVX2 | AVX_VNNI * has_avx_vnni();
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return sets;
    sets |= AVX512 | (HAS("avx512vnni") ? VNNI | AMX * may_use_amx() : 0);
#endif
    return sets;
}

// A transfer is a native call like any other: runs of bytes, along `rank` axes, fastest first.
struct copy {
    const uint8_t *source;
    uint8_t *target;
    int64_t run, rank;
    struct {
        int64_t count, source_step, target_step;
    } axes[];
};

uint32_t qc_copy(const struct copy *copy, uint32_t part, uint32_t parts) {
    if (copy->rank == 0) {
        int64_t start = copy->run * part / parts, stop = copy->run * (part + 1) / parts;
        memmove(copy->target + start, copy->source + start, stop - start);
        return 0;
    }
    int64_t rows = 1;
    for (int64_t axis = 0; axis < copy->rank; axis++) rows *= copy->axes[axis].count;
    for (int64_t row = rows * part / parts, stop = rows * (part + 1) / parts; row < stop;) {
        const uint8_t *source = copy->source;
        uint8_t *target = copy->target;
        for (int64_t axis = 0, rest = row; axis < copy->rank; rest /= copy->axes[axis++].count) {
            source += rest % copy->axes[axis].count * copy->axes[axis].source_step;
            target += rest % copy->axes[axis].count * copy->axes[axis].target_step;
        }
        int64_t count = MIN(copy->axes[0].count - row % copy->axes[0].count, stop - row);
        for (int64_t i = 0; i < count; i++) {
            memmove(target + i * copy->axes[0].target_step, source + i * copy->axes[0].source_step,
                    copy->run);
        }
        row += count;
    }
    return 0;
}

// Threads live for one run, so that none is left behind and a fork finds none. Whoever is awake
// takes the next part, so a thread that has lost its core holds up no part that it has not begun.
struct pool {
    char apart_from_others[CACHE_LINE];
    _Atomic int32_t unclaimed;
    _Atomic int32_t closing;
    const struct step *step;  // With `parts`, it changes only while no part is unfinished.
    uint32_t parts;
    char apart_from_claims[CACHE_LINE];
    _Atomic int32_t unfinished;
    _Atomic uint32_t status;
    int64_t workers;
    pthread_t threads[MAX_THREADS];
};

static void wait_a_little(int64_t *waited) {
    if (++*waited < SPINS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    } else if (*waited < SPINS + YIELDS) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

static void run_part(struct pool *pool, uint32_t part) {
    uint32_t status = pool->step->function(pool->step->arguments, part, pool->parts);
    if (status) pool->status = status;
    pool->unfinished--;
}

// Runs a part that nobody has taken. Returns 0 if there is none.
static int take_part(struct pool *pool) {
    for (int32_t left = pool->unclaimed; left > 0;) {
        if (atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
            run_part(pool, pool->parts - left);
            return 1;
        }
    }
    return 0;
}

static void *work(void *argument) {
    struct pool *pool = argument;
    for (int64_t waited = 0; !pool->closing;) {
        if (take_part(pool)) waited = 0;
        else wait_a_little(&waited);
    }
    return NULL;
}

// Starts as many of the threads as the system allows. Signals are left to Python's own.
static struct pool *start_pool(int64_t threads) {
    struct pool *pool = calloc(1, sizeof *pool);
    if (!pool) return NULL;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
#if !defined(_WIN32)
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
#endif
    while (pool->workers < MIN(threads, MAX_THREADS) - 1 &&
           !pthread_create(&pool->threads[pool->workers], &attributes, work, pool)) {
        pool->workers++;
    }
#if !defined(_WIN32)
    pthread_sigmask(SIG_SETMASK, &before, NULL);
#endif
    pthread_attr_destroy(&attributes);
    return pool;
}

void qc_end_pool(struct pool **pool) {
    (*pool)->closing = 1;
    for (int64_t i = 0; i < (*pool)->workers; i++) pthread_join((*pool)->threads[i], NULL);
    free(*pool);
    *pool = NULL;
}

static uint32_t run_shared(const struct step *step, struct pool *pool) {
    pool->step = step;
    pool->parts = step->parts ? step->parts : pool->workers + 1;
    pool->unfinished = pool->parts;
    pool->unclaimed = pool->parts - 1;
    run_part(pool, 0);  // Always the same share, whose inputs are likely in this core's cache.
    while (take_part(pool)) continue;
    for (int64_t waited = 0; pool->unfinished;) wait_a_little(&waited);
    return pool->status;
}

static uint32_t run_alone(const struct step *step) {
    uint32_t status = 0, parts = step->parts ? step->parts : 1;
    for (uint32_t part = 0; part < parts && !status; part++) {
        status = step->function(step->arguments, part, parts);
    }
    return status;
}

#if !defined(CLOCK_MONOTONIC_COARSE)
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// Runs steps from `start` until `stop`, a step of Python's, a failure or the end of a stint.
// Returns the first step that is not done.
int64_t qc_run(const struct step *steps, int64_t start, int64_t stop, int64_t threads,
               struct pool **pool, uint32_t *status) {
    int64_t deadline = now_ns() + STINT_NS, at = start;
    *status = 0;
    while (at < stop && steps[at].function) {
        int shared = steps[at].shared && threads > 1;
        if (shared && !*pool) *pool = start_pool(threads);
        *status = shared && *pool ? run_shared(&steps[at], *pool) : run_alone(&steps[at]);
        if (*status) break;
        at++;
        if ((steps[at - 1].shared || at % 16 == 0) && now_ns() > deadline) break;
    }
    return at;
}

// A program with no step of Python's, whose edges only transfers touch. `edges.py` fills it in.
struct program {
    const struct step *steps;
    int64_t step_count, useful_threads;
    const struct end {
        uint8_t **address; // Among a transfer's arguments.
        int64_t edge, offset;
    } *ends;
    int64_t end_count;
};

// Runs it all on the caller's memory, for a caller in C.
uint32_t qc_run_at(const struct program *program, uint8_t *const *edges, int64_t threads) {
    for (const struct end *end = program->ends; end < program->ends + program->end_count; end++)
        *end->address = edges[end->edge] + end->offset;
    struct pool *pool = NULL;
    uint32_t status = 0;
    threads = MIN(threads, program->useful_threads);
    for (int64_t at = 0; at < program->step_count && !status;)
        at = qc_run(program->steps, at, program->step_count, threads, &pool, &status);
    if (pool) qc_end_pool(&pool);
    return status;
}
