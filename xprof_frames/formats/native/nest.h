/* The self times and parents of intervals in one pass. intervals/sweep.py does the same for any order, in NumPy. */
#ifndef XPROF_FRAMES_NEST_H
#define XPROF_FRAMES_NEST_H

#include "wire.h"

typedef enum { DECLINED, FLAT, NESTED } Nesting;
enum { DEEPEST = 256 };

/* Writes each duration less those of its direct children, never below 0. FLAT means that no row has
 * a child, and then nothing is written. It declines rows that are not in order of start, longer first,
 * nesting that is too deep, and times that are out of range. */
static Nesting self_times(const int64_t *starts, const int64_t *durations, size_t count, int64_t *out) {
    struct {
        int64_t end;
        size_t row;
    } around[DEEPEST];
    size_t depth = 0;
    Nesting found = FLAT;
    for (size_t row = 0; row < count; row++) {
        int64_t start = starts[row], duration = durations[row];
        if (duration < 0 || start > INT64_MAX - duration) return DECLINED;
        if (row && start <= starts[row - 1] && (start < starts[row - 1] || duration > durations[row - 1]))
            return DECLINED;
        while (depth && around[depth - 1].end < start + duration) depth--;
        if (depth == DEEPEST) return DECLINED;
        if (depth && found == FLAT) {
            memcpy(out, durations, row * sizeof *out);
            found = NESTED;
        }
        if (found == NESTED) out[row] = duration;
        if (depth) {
            int64_t *parent = out + around[depth - 1].row;
            *parent = *parent > duration ? *parent - duration : 0;
        }
        around[depth].end = start + duration;
        around[depth++].row = row;
    }
    return found;
}

/* Writes the nearest earlier row that contains each, or -1. It declines rows that are out of order. */
static Nesting parents(const int64_t *starts, const int64_t *ends, size_t count, int64_t *out) {
    for (size_t row = 0; row < count; row++) {
        if (row && starts[row] <= starts[row - 1] && (starts[row] < starts[row - 1] || ends[row] > ends[row - 1]))
            return DECLINED;
        int64_t parent = (int64_t)row - 1;
        while (parent >= 0 && ends[parent] < ends[row]) parent = out[parent];
        out[row] = parent;
    }
    return NESTED;
}

#endif
