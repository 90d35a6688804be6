/* The clock, and what a timed job reports. */
#pragma once

#include <stdint.h>
#include <string.h>
#include <time.h>

struct outcome {
    uint64_t operations, nanos, p50, p99, fewest;
};

static inline uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Latencies, with this many buckets for each power of two. */
enum { STEPS = 512 };
static uint32_t histogram[24 * STEPS];

static inline void record(uint64_t nanos)
{
    uint32_t value = nanos < UINT32_MAX ? nanos : UINT32_MAX;
    int shift = __builtin_clz(STEPS) - __builtin_clz(value | STEPS);
    histogram[shift * STEPS + (value >> shift)]++;
}

static uint64_t percentile(uint64_t total, uint64_t percent)
{
    uint64_t bucket = 0, seen = histogram[0];
    while (seen * 100 < total * percent)
        seen += histogram[++bucket];
    uint64_t shift = bucket < STEPS ? 0 : bucket / STEPS - 1;
    return (bucket - shift * STEPS) << shift;
}

/* Adds the percentiles of a job that recorded every operation, and empties the histogram. */
static struct outcome with_latency(struct outcome outcome)
{
    outcome.p50 = percentile(outcome.operations, 50);
    outcome.p99 = percentile(outcome.operations, 99);
    memset(histogram, 0, sizeof histogram);
    return outcome;
}
