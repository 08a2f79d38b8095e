/* Growing tables of int64, and one that numbers the distinct values that it is shown. */
#ifndef XPROF_FRAMES_ROWS_H
#define XPROF_FRAMES_ROWS_H

#include <stdlib.h>
#include <string.h>

#include "wire.h"

typedef struct {
    int64_t *cells;
    size_t size, capacity;
    bool out_of_memory;
} Rows;

static inline bool reserve(Rows *rows, size_t width) {
    if (rows->cells && rows->size + width <= rows->capacity) return true;
    size_t capacity = 2 * rows->capacity + width + 64;
    int64_t *cells = realloc(rows->cells, capacity * sizeof *cells);
    if ((rows->out_of_memory = !cells)) return false;
    rows->cells = cells;
    rows->capacity = capacity;
    return true;
}

static inline bool append(Rows *rows, const int64_t *row, size_t width) {
    if (!reserve(rows, width)) return false;
    memcpy(rows->cells + rows->size, row, width * sizeof *row);
    rows->size += width;
    return true;
}

#define APPEND(rows, ...) \
    append(rows, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* An id is (kind, plane, id). A string is (kind, start, length), and `copy` is its place in `copies`. */
typedef struct {
    int64_t kind, first, second, hash, uses, copy;
} Symbol;
enum { SYMBOL_WIDTH = sizeof(Symbol) / sizeof(int64_t) };

/* Symbols are numbered in order of first sight, so two passes over the same bytes agree. */
typedef struct {
    Rows rows;
    const uint8_t *data; /* what the strings lie in, if all of it is in memory */
    Rows copies;         /* or else the strings, since the piece of a file that held one may be gone */
    uint32_t *buckets;   /* a symbol's number plus one, or 0 */
    size_t mask;
    struct {
        uint32_t plane, number; /* the plane plus one, or 0 */
    } *small_ids;               /* a short cut past the hashing, for each of two kinds */
} Symbols;
enum { SMALL_IDS = 1 << 16, LONGEST_SHARED_STRING = 1 << 16 };

HOT uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 32;
}

static inline uint64_t hash_bytes(Bytes text) {
    uint64_t left = (uint64_t)(text.end - text.at), right = 1, words[2];
    for (; text.end - text.at >= 16; text.at += 16) {
        memcpy(words, text.at, 16);
        left = mix(left, words[0]);
        right = mix(right, words[1]);
    }
    words[0] = words[1] = 0;
    memcpy(words, text.at, (size_t)(text.end - text.at));
    return mix(mix(mix(left, words[0]), mix(right, words[1])), 0);
}

static inline int64_t add_symbol(Symbols *symbols, Symbol symbol) {
    size_t count = symbols->rows.size / SYMBOL_WIDTH + 1, first_to_place = count - 1;
    if (!APPEND(&symbols->rows, symbol.kind, symbol.first, symbol.second, symbol.hash, 1, symbol.copy))
        return -1;
    if (4 * count > symbols->mask) {
        free(symbols->buckets);
        symbols->mask = symbols->mask ? 2 * symbols->mask + 1 : 255;
        symbols->buckets = count < UINT32_MAX ? calloc(symbols->mask + 1, sizeof(uint32_t)) : NULL;
        if ((symbols->rows.out_of_memory = !symbols->buckets)) return -1;
        first_to_place = 0;
    }
    for (size_t number = first_to_place; number < count; number++) {
        size_t bucket = (size_t)((Symbol *)symbols->rows.cells)[number].hash;
        while (symbols->buckets[bucket & symbols->mask]) bucket++;
        symbols->buckets[bucket & symbols->mask] = (uint32_t)number + 1;
    }
    return (int64_t)count - 1;
}

HOT const void *text_of(const Symbols *symbols, const Symbol *symbol) {
    return symbols->data ? symbols->data + symbol->first : (void *)(symbols->copies.cells + symbol->copy);
}

/* The symbol's number, or -1 when memory ran out. `text` is NULL for an id. */
HOT int64_t intern(Symbols *symbols, Symbol symbol, const uint8_t *text) {
    for (size_t bucket = (size_t)symbol.hash; symbols->buckets; bucket++) {
        uint32_t entry = symbols->buckets[bucket & symbols->mask];
        if (!entry) break;
        Symbol *known = (Symbol *)symbols->rows.cells + entry - 1;
        if (known->hash == symbol.hash && known->kind == symbol.kind &&
            known->second == symbol.second &&
            (text ? !memcmp(text_of(symbols, known), text, (size_t)symbol.second)
                  : known->first == symbol.first)) {
            known->uses++;
            return entry - 1;
        }
    }
    if (text && !symbols->data) {
        size_t width = ((size_t)symbol.second + 7) / 8;
        if ((symbols->rows.out_of_memory = !reserve(&symbols->copies, width))) return -1;
        symbol.copy = (int64_t)symbols->copies.size;
        memcpy(symbols->copies.cells + symbol.copy, text, (size_t)symbol.second);
        symbols->copies.size += width;
    }
    return add_symbol(symbols, symbol);
}

APART int64_t intern_any_id(Symbols *symbols, int64_t kind, int64_t plane, uint64_t id) {
    int64_t hash = (int64_t)mix(mix(1, (uint64_t)plane), id);
    int64_t number = intern(symbols, (Symbol){kind, plane, (int64_t)id, hash, 0, 0}, NULL);
    if (number < 0) return number;
    if (!symbols->small_ids && ((Symbol *)symbols->rows.cells)[number].uses > 32)
        symbols->small_ids = calloc(2 * SMALL_IDS, sizeof *symbols->small_ids);
    if (symbols->small_ids && id < SMALL_IDS && (uint64_t)plane < UINT32_MAX) {
        symbols->small_ids[2 * id + (kind > 1)].plane = (uint32_t)plane + 1;
        symbols->small_ids[2 * id + (kind > 1)].number = (uint32_t)number;
    }
    return number;
}

HOT int64_t intern_id(Symbols *symbols, int64_t kind, int64_t plane, uint64_t id) {
    size_t at = 2 * id + (kind > 1);
    if (symbols->small_ids && id < SMALL_IDS && symbols->small_ids[at].plane == plane + 1)
        return symbols->small_ids[at].number;
    return intern_any_id(symbols, kind, plane, id);
}

/* A very long string, such as a program, is neither copied nor compared: each is a symbol of its own. */
APART int64_t intern_bytes(Symbols *symbols, int64_t kind, int64_t start, Bytes text) {
    Symbol symbol = {kind, start, text.end - text.at, (int64_t)mix(1, (uint64_t)start), 0, 0};
    if (symbol.second > LONGEST_SHARED_STRING) return add_symbol(symbols, symbol);
    symbol.hash = (int64_t)hash_bytes(text);
    return intern(symbols, symbol, text.at);
}

static inline void free_symbols(Symbols *symbols) {
    free(symbols->rows.cells);
    free(symbols->copies.cells);
    free(symbols->buckets);
    free(symbols->small_ids);
}

#endif
