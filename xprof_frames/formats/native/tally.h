/* Single passes over columns that refer to the rows of a small table. Each gives false for a row past its end. */
#ifndef XPROF_FRAMES_TALLY_H
#define XPROF_FRAMES_TALLY_H

#include "wire.h"

/* out = table[rows]. `out` may be `rows`. */
static bool look_up(const uint32_t *table, size_t size, const uint32_t *rows, size_t count, uint32_t *out) {
    for (size_t i = 0; i < count; i++) {
        uint32_t row = rows[i];
        if (row >= size) return false;
        out[i] = table[row];
    }
    return true;
}

/* Writes where each row is first referred to, and leaves the others. */
static bool first_uses(uint32_t *first, size_t size, const uint32_t *rows, size_t count) {
    while (count--) {
        uint32_t row = rows[count];
        if (row >= size) return false;
        first[row] = (uint32_t)count;
    }
    return true;
}

/* Sums wrap. `all_bits` has every bit of any time, so it tells the caller whether they could have. */
typedef struct {
    uint64_t count, time, self_time, least_time, all_bits;
} Tally;

static bool add_times(Tally *tallies, size_t size, const uint32_t *rows, const uint64_t *times,
                      const uint64_t *self_times, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t row = rows[i];
        if (row >= size) return false;
        uint64_t time = times[i], self_time = self_times[i];
        Tally *tally = tallies + row;
        tally->least_time = tally->count++ && tally->least_time < time ? tally->least_time : time;
        tally->time += time;
        tally->self_time += self_time;
        tally->all_bits |= time | self_time;
    }
    return true;
}

#endif
