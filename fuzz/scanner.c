/* A libFuzzer harness for the C scanner. Both passes run, into arrays of exactly the counted size.
 * The lines are also read as from a file, in small pieces, which must give the same. */
#include <assert.h>

#include "../xprof_frames/formats/native/highway.h"
#include "../xprof_frames/formats/native/nest.h"
#include "../xprof_frames/formats/native/scan.h"
#include "../xprof_frames/formats/native/tally.h"

static const uint8_t *file_content;

static bool read_file(int file, int64_t start, uint8_t *out, size_t length) {
    memcpy(out, file_content + start, length);
    return true;
}

static uint64_t digest(uint64_t hash, const void *bytes, size_t size) {
    return size ? mix(hash, hash_bytes((Bytes){bytes, (const uint8_t *)bytes + size})) : hash;
}

/* Every column is full, and two that come in pairs have the same owners. */
static void check_slots(const Slot *slots, const Output *out) {
    for (size_t slot = 0; slot < out->slot_count; slot++) {
        const Column *column = out->columns + slot;
        int64_t uses = slots[slot].uses, before = slots[slot].follows;
        assert(column->next == column->end);
        if (before >= 0 && slots[before].uses == uses)
            assert(!memcmp(out->owners + column->end - uses, out->owners + out->columns[before].end - uses,
                           4 * (size_t)uses));
    }
}

/* Runs nest.h and tally.h on the events. A table that lacks its last row may be refused, but not overrun. */
static void check_shortcuts(const Output *out, size_t symbol_count) {
    size_t count = out->event_count;
    int64_t *own = malloc(8 * count);
    if (self_times(out->offsets, out->durations, count, own) == NESTED)
        for (size_t row = 0; row < count; row++) assert(own[row] >= 0 && own[row] <= out->durations[row]);
    if (parents(out->offsets, out->durations, count, own) == NESTED)
        for (size_t row = 0; row < count; row++) assert(own[row] >= -1 && own[row] < (int64_t)row);
    free(own);
    for (size_t size = symbol_count ? symbol_count - 1 : 0; size <= symbol_count; size++) {
        uint32_t *first = calloc(size, 4), *examples = malloc(4 * count);
        Tally *tallies = calloc(size, sizeof(Tally));
        bool fits = first_uses(first, size, out->metadata, count);
        assert(fits || size < symbol_count);
        assert(fits == look_up(first, size, out->metadata, count, examples));
        assert(fits == add_times(tallies, size, out->metadata, (uint64_t *)out->durations,
                                 (uint64_t *)out->offsets, count));
        for (size_t row = 0; fits && row < count; row++) {
            assert(examples[row] <= row && out->metadata[examples[row]] == out->metadata[row]);
            assert(tallies[out->metadata[row]].least_time <= (uint64_t)out->durations[row]);
        }
        free(first), free(examples), free(tallies);
    }
}

/* Returns a digest of all that was read, or 0. */
static uint64_t both_passes(Source *data, Section section, const Rows *found, size_t header_width) {
    uint64_t hash = 0;
    const Span *spans = (const Span *)found->cells;
    size_t count = found->size / 4;
    Scan counted = {0}, filled = {0};
    if (scan(data, section, spans, count, NULL, &counted)) {
        Output out = {.slot_count = counted.slots.size / SLOT_WIDTH};
        for (size_t row = 0; section == LINES && row < count; row++)
            out.event_count += (size_t)counted.headers.cells[row * header_width];
        out.column_count = out.slot_count;
        int64_t *columns = malloc(8 * out.slot_count);
        out.column_of_slot = columns;
        out.columns = malloc(sizeof(Column) * out.slot_count);
        const Slot *slots = (const Slot *)counted.slots.cells;
        for (size_t slot = 0; slot < out.slot_count; slot++) {
            int64_t first = (int64_t)out.stat_count;
            columns[slot] = (int64_t)slot;
            out.columns[slot] = (Column){first, first + slots[slot].uses, slots[slot].kinds};
            out.stat_count += (size_t)slots[slot].uses;
        }
        out.owner_count = out.stat_count, out.kind_count = out.stat_count / 2;
        void *arrays[] = {
            out.metadata = malloc(4 * out.event_count),  out.offsets = malloc(8 * out.event_count),
            out.durations = malloc(8 * out.event_count), out.aggregated = calloc(out.event_count, 1),
            out.owners = malloc(4 * out.owner_count),    out.kinds = malloc(out.kind_count),
            out.bits = malloc(8 * out.stat_count),       out.columns, columns,
        };
        bool ok = scan(data, section, spans, count, &out, &filled);
        assert(ok); /* what can be counted can be filled */
        check_slots(slots, &out);
        check_shortcuts(&out, filled.symbols.rows.size / SYMBOL_WIDTH);
        hash = digest(1, filled.headers.cells, 8 * filled.headers.size);
        hash = digest(digest(hash, out.offsets, 8 * out.event_count), out.bits, 8 * out.stat_count);
        for (size_t at = 0; at < filled.symbols.rows.size; at += SYMBOL_WIDTH) {
            const int64_t *symbol = filled.symbols.rows.cells + at;
            if (symbol[0] == METADATA_SYMBOL || symbol[0] == 7) continue; /* ids, not strings */
            uint8_t *text = malloc((size_t)symbol[2]);
            assert(gather(data, symbol + 1, 1, text, symbol[2]));
            hash = digest(hash, text, (size_t)symbol[2]);
            free(text);
        }
        for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
    }
    free_scan(&counted);
    free_scan(&filled);
    return hash;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    Bytes data = {bytes, bytes + size};
    volatile uint64_t hash = highway_hash(data);
    (void)hash;
    file_content = bytes;
    Source whole = in_memory(data), file = {.size = (int64_t)size, .read = read_file, .piece = size % 97};
    Rows planes = {0}, lines = {0};
    bool is_found = find_lines(&file, &planes, &lines);
    uint64_t in_pieces = is_found ? both_passes(&file, LINES, &lines, 9) : 0;
    Outline found = {0};
    if (outline(data, &found)) {
        both_passes(&whole, PLANES, &found.planes, 4);
        both_passes(&whole, EVENT_METADATA, &found.event_metadata, 7);
        assert(both_passes(&whole, LINES, &found.lines, 9) == in_pieces || !is_found);
    }
    free(planes.cells);
    free(lines.cells);
    free(file.buffer);
    free_outline(&found);
    return 0;
}
