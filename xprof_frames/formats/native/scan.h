/* XSpace bytes to flat columns. Knows the field numbers, and nothing of what the values mean.
 *
 * outline() finds the planes, lines and metadata entries without looking inside them. scan()
 * then reads any run of those twice: first to count, then to fill the arrays that the caller
 * has sized from the counts. Runs share nothing, so threads can scan them side by side.
 *
 * Lines, which are most of a file, can be scanned from it in pieces. find_lines() tells where they are.
 */
#ifndef XPROF_FRAMES_SCAN_H
#define XPROF_FRAMES_SCAN_H

#include "rows.h"
#include "source.h"

/* The part of the data that holds one plane, line or metadata entry. */
typedef struct {
    int64_t plane, start, end, id;
} Span;

/* Strings are given as two cells: start and length. */
typedef struct {
    Rows planes, lines, event_metadata; /* Span */
    Rows stat_metadata;                 /* plane, id, name, description */
    Rows notes;                         /* field number, text */
} Outline;

typedef enum { PLANES, LINES, EVENT_METADATA } Section;

/* What the first pass learns of one stat id on one plane. */
typedef struct {
    int64_t number, plane, id, uses;
    int64_t kinds;   /* a bit for each kind of value that it had */
    int64_t follows; /* the slot whose stat came right before each use, in the same owner; or -1 */
} Slot;
enum { SLOT_WIDTH = sizeof(Slot) / sizeof(int64_t) };

/* The rows from `next` to `end` take the values of one stat, whose `kinds` are as in a Slot. */
typedef struct {
    int64_t next, end, kinds;
} Column;

/* Where the second pass writes. `owners` and `kinds` may be shorter than `bits`: the caller puts last
 * the columns for which it can tell them from the slots, so that they cost no memory. */
typedef struct {
    size_t event_count, stat_count, owner_count, kind_count, slot_count, column_count;
    uint32_t *metadata; /* symbol numbers */
    int64_t *offsets, *durations;
    uint8_t *aggregated; /* comes zeroed */
    uint32_t *owners;
    uint8_t *kinds; /* the field number of the value */
    uint64_t *bits; /* a number, or a symbol number */
    const int64_t *column_of_slot;
    Column *columns;
    uint32_t first_owner;
} Output;

typedef struct {
    Rows headers;     /* per span, the fields of its plane, line or entry */
    Rows children;    /* owner, child id */
    Rows slots;       /* Slot */
    Symbols stat_ids; /* numbers the slots */
    Symbols symbols;  /* event metadata ids, references and strings */
} Scan;

enum { METADATA_SYMBOL = 1 };

/* These return false for malformed data, a failed read, or when memory ran out. */
bool outline(Bytes data, Outline *result);
/* Gives a Span per plane and line, whose `id` is where its tag starts. It refuses groups. */
bool find_lines(Source *source, Rows *planes, Rows *lines);
/* Copies (start, length) pairs, end to end. */
bool gather(Source *source, const int64_t *pairs, size_t count, uint8_t *out, int64_t room);
bool scan(Source *source, Section section, const Span *spans, size_t count, const Output *output,
          Scan *result);

void free_outline(Outline *result);
void free_scan(Scan *result);

#endif
