#include "scan.h"

#define TEXT(bytes) (bytes).at - data, (bytes).end - (bytes).at
#define RANGE(bytes) (bytes).at - data, (bytes).end - data

static bool outline_stat_metadata(const uint8_t *data, int64_t plane, Bytes entry, Rows *rows) {
    int64_t id = 0;
    Bytes name = {data, data}, description = name;
    EACH_FIELD(part, entry) {
        if (part.tag == TAG(1, VARINT)) id = (int64_t)part.value;
        if (part.tag != TAG(2, BYTES)) continue;
        EACH_FIELD(field, part.body) {
            if (field.tag == TAG(2, BYTES)) name = field.body;
            if (field.tag == TAG(3, BYTES)) description = field.body;
        }
    }
    return APPEND(rows, plane, id, TEXT(name), TEXT(description));
}

static bool outline_event_metadata(const uint8_t *data, int64_t plane, Bytes entry, Rows *rows) {
    int64_t id = 0;
    Bytes rest = entry;
    EACH_FIELD(part, rest) if (part.tag == TAG(1, VARINT)) id = (int64_t)part.value;
    return APPEND(rows, plane, RANGE(entry), id);
}

static bool outline_plane(const uint8_t *data, int64_t plane, Bytes body, Outline *result) {
    bool ok = APPEND(&result->planes, plane, RANGE(body), 0);
    EACH_FIELD(field, body) {
        if (!ok) break;
        if (field.tag == TAG(3, BYTES)) ok = APPEND(&result->lines, plane, RANGE(field.body), 0);
        if (field.tag == TAG(4, BYTES))
            ok = outline_event_metadata(data, plane, field.body, &result->event_metadata);
        if (field.tag == TAG(5, BYTES))
            ok = outline_stat_metadata(data, plane, field.body, &result->stat_metadata);
    }
    return ok;
}

bool outline(Bytes space, Outline *result) {
    const uint8_t *data = space.at;
    int64_t planes = 0;
    EACH_FIELD(field, space) {
        int64_t number = (int64_t)(field.tag >> 3);
        if ((field.tag & 7) != BYTES || number > 4) continue;
        if (number == 1 ? !outline_plane(data, planes++, field.body, result)
                        : !APPEND(&result->notes, number, TEXT(field.body)))
            return false;
    }
    return true;
}

/* Reads the field at `*position` and moves past it, without loading the body of a string or message. */
static bool skip_field(Source *source, int64_t *position, int64_t end, uint64_t *tag, int64_t *body) {
    enum { LONGEST_HEAD = 15 };
    Bytes in;
    Field field = {0};
    if (!view(source, *position, end, LONGEST_HEAD, &in) || !read_tag(&in, &field)) return false;
    uint64_t length = 0;
    if (!((field.tag & 7) == BYTES ? read_varint(&in, 5, &length) : read_value(&in, &field))) return false;
    *tag = field.tag;
    *body = position_of(source, in.at);
    *position = *body + (int64_t)length;
    return *position <= end;
}

bool find_lines(Source *source, Rows *planes, Rows *lines) {
    uint64_t tag;
    for (int64_t plane = 0, start = 0, end = 0, at; start < source->size; start = end) {
        if (!skip_field(source, &end, source->size, &tag, &at)) return false;
        if (tag != TAG(1, BYTES)) continue;
        if (!APPEND(planes, plane, at, end, start)) return false;
        while (at < end) {
            int64_t head = at, body;
            if (!skip_field(source, &at, end, &tag, &body)) return false;
            if (tag == TAG(3, BYTES) && !APPEND(lines, plane, body, at, head)) return false;
        }
        plane++;
    }
    return true;
}

bool gather(Source *source, const int64_t *pairs, size_t count, uint8_t *out, int64_t room) {
    for (size_t i = 0; i < count; i++) {
        int64_t start = pairs[2 * i], length = pairs[2 * i + 1];
        if (start < 0 || length < 0 || length > room || start > source->size - length) return false;
        if (!length) continue;
        Bytes text;
        if (!view(source, start, start + length, length, &text)) return false;
        memcpy(out, text.at, (size_t)length);
        out += length, room -= length;
    }
    return true;
}

enum { ONE_BYTE_IDS = 128 };
enum { FIRST_SYMBOL_KIND = 5, REFERENCE_KIND = 7 };

/* In the functions below, `out` is NULL while counting. Every write is checked against its array,
 * so bytes that change between the passes give an error and no overrun. */
typedef struct {
    Source *source;
    int64_t plane;
    size_t records; /* events, entries or planes so far: the owner of the next stat */
    Scan *result;
    void *targets[ONE_BYTE_IDS]; /* a short cut to what `find_target` gave on this plane */
} Pass;

typedef struct {
    uint64_t id, kind, bits;
    Bytes text;
} Stat;

static bool read_any_stat(Bytes body, Stat *stat) {
    *stat = (Stat){0};
    EACH_FIELD(field, body) {
        switch (field.tag) {
            case TAG(1, VARINT): stat->id = field.value; break;
            case TAG(2, FIXED64):
            case TAG(3, VARINT):
            case TAG(4, VARINT):
            case TAG(7, VARINT): stat->kind = field.tag >> 3, stat->bits = field.value; break;
            case TAG(5, BYTES):
            case TAG(6, BYTES):
            case TAG(8, BYTES): stat->kind = field.tag >> 3, stat->text = field.body; break;
        }
    }
    return true;
}

/* Reads the next field of an event if it is a stat as writers usually put it: an id of one byte, then
 * one short value. Needs SLACK. */
HOT bool take_usual_stat(Bytes *rest, Stat *stat) {
    const uint8_t *at = rest->at, *value = at + 4;
    uint32_t head = at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
    if ((head & 0x80ff80ff) != (TAG(4, BYTES) | TAG(1, VARINT) << 16)) return false;
    if (at[1] < 4 || at[1] > rest->end - at - 2) return false;
    const uint8_t *end = at + 2 + at[1], tag = *value;
    if (tag == TAG(3, VARINT) || tag == TAG(4, VARINT) || tag == TAG(7, VARINT)) {
        if (take_varint(value, tag, &stat->bits) != end) return false;
    } else if (tag == TAG(5, BYTES) && value[1] == end - value - 2) {
        stat->text = (Bytes){value + 2, end};
    } else if (tag != TAG(2, FIXED64) || end - value != 9) {
        return false;
    } else {
        read_fixed(&(Bytes){value + 1, end}, 8, &stat->bits);
    }
    stat->id = at[3], stat->kind = tag >> 3;
    rest->at = end;
    return true;
}

/* The Slot of a stat id while counting, and else its Column. NULL on failure. */
APART void *find_target(Pass *pass, const Output *out, uint64_t id, int64_t previous) {
    Rows *slots = &pass->result->slots;
    int64_t number = intern_id(&pass->result->stat_ids, 0, pass->plane, id);
    if (number < 0) return NULL;
    void *target;
    if (out) {
        if ((size_t)number >= out->slot_count) return NULL;
        size_t column = (size_t)out->column_of_slot[number];
        if (column >= out->column_count || (size_t)out->columns[column].end > out->stat_count) return NULL;
        target = out->columns + column;
    } else {
        if ((size_t)number == slots->size / SLOT_WIDTH) {
            memset(pass->targets, 0, sizeof pass->targets); /* the slots may move */
            if (!APPEND(slots, number, pass->plane, (int64_t)id, 0, 0, previous)) return NULL;
        }
        target = (Slot *)slots->cells + number;
    }
    if (id < ONE_BYTE_IDS) pass->targets[id] = target;
    return target;
}

/* `previous` is the slot of the owner's last stat, or -1. */
HOT bool add_stat(Pass *pass, const Output *out, Stat stat, int64_t *previous) {
    void *target = stat.id < ONE_BYTE_IDS ? pass->targets[stat.id] : NULL;
    if (!target && !(target = find_target(pass, out, stat.id, *previous))) return false;
    if (!out) {
        Slot *slot = target;
        slot->uses++;
        slot->kinds |= 1 << stat.kind;
        if (slot->follows != *previous) slot->follows = -1;
        *previous = slot->number;
        return true;
    }
    if (stat.kind >= FIRST_SYMBOL_KIND) {
        Symbols *symbols = &pass->result->symbols;
        int64_t symbol = stat.kind == REFERENCE_KIND
                             ? intern_id(symbols, REFERENCE_KIND, pass->plane, stat.bits)
                             : intern_bytes(symbols, (int64_t)stat.kind,
                                            position_of(pass->source, stat.text.at), stat.text);
        if (symbol < 0) return false;
        stat.bits = (uint64_t)symbol;
    }
    Column *column = target;
    size_t row = (size_t)column->next++;
    if (row >= (size_t)column->end || !(column->kinds >> stat.kind & 1)) return false;
    out->bits[row] = stat.bits;
    if (row < out->owner_count) out->owners[row] = out->first_owner + (uint32_t)pass->records;
    if (row < out->kind_count) out->kinds[row] = (uint8_t)stat.kind;
    return true;
}

APART bool scan_any_stat(Pass *pass, const Output *out, Bytes body, int64_t *previous) {
    Stat stat;
    return read_any_stat(body, &stat) && add_stat(pass, out, stat, previous);
}

typedef struct {
    uint64_t id, offset, duration;
    bool aggregated;
} Event;

HOT bool add_event(Pass *pass, const Output *out, Event event) {
    size_t row = pass->records++;
    if (!out) return true;
    int64_t symbol = intern_id(&pass->result->symbols, METADATA_SYMBOL, pass->plane, event.id);
    if (symbol < 0 || row >= out->event_count) return false;
    out->metadata[row] = (uint32_t)symbol;
    out->offsets[row] = (int64_t)event.offset;
    out->durations[row] = (int64_t)event.duration;
    if (event.aggregated) out->aggregated[row] = true;
    return true;
}

/* Reads the fields that are left of an event, whatever their order. */
APART bool finish_event(Pass *pass, const Output *out, Bytes rest, Event event, int64_t previous) {
    EACH_FIELD(field, rest) {
        switch (field.tag) {
            case TAG(1, VARINT): event.id = field.value; break;
            case TAG(2, VARINT): event.offset = field.value, event.aggregated = false; break;
            case TAG(5, VARINT): event.offset = field.value, event.aggregated = true; break;
            case TAG(3, VARINT): event.duration = field.value; break;
            case TAG(4, BYTES):
                if (!scan_any_stat(pass, out, field.body, &previous)) return false;
        }
    }
    return add_event(pass, out, event);
}

/* Takes the fields in the order in which writers put them, and leaves any others to `finish_event`. */
HOT bool scan_event(Pass *pass, const Output *out, Bytes body) {
    if (pass->source->held.end - body.end < SLACK) return finish_event(pass, out, body, (Event){0}, -1);
    Event event = {0};
    Bytes rest = body;
    rest.at = take_varint(rest.at, TAG(1, VARINT), &event.id);
    rest.at = take_varint(rest.at, TAG(2, VARINT), &event.offset);
    rest.at = take_varint(rest.at, TAG(3, VARINT), &event.duration);
    if (rest.at > rest.end) return finish_event(pass, out, body, (Event){0}, -1);
    if (!out) event = (Event){0}; /* so that the compiler leaves out the decoding */
    int64_t previous = -1;
    while (rest.at < rest.end) {
        Stat stat = {0};
        if (!take_usual_stat(&rest, &stat)) return finish_event(pass, out, rest, event, previous);
        if (!add_stat(pass, out, stat, &previous)) return false;
    }
    return add_event(pass, out, event);
}

/* Scans one event, and the short ones that follow it in `rest`. */
HOT bool scan_events(Pass *pass, const Output *out, Bytes first, Bytes *rest) {
    Bytes event = first, in = *rest;
    do {
        if (!scan_event(pass, out, event)) return false;
    } while (take_short_bytes(&in, TAG(4, BYTES), &event));
    *rest = in;
    return true;
}

/* A function for each pass, so that the compiler gives each loop all its registers. */
APART bool count_events(Pass *pass, Bytes first, Bytes *rest) { return scan_events(pass, NULL, first, rest); }

APART bool fill_events(Pass *pass, const Output *out, Bytes first, Bytes *rest) {
    return out && scan_events(pass, out, first, rest);
}

#define PLACE(bytes) position_of(pass->source, (bytes).at), (bytes).end - (bytes).at

typedef struct {
    int64_t start, length;
} Text;

static bool scan_line(Pass *pass, const Output *out, Span span) {
    int64_t id = 0, display_id = 0, timestamp = 0, duration = 0;
    size_t first_event = pass->records;
    Text name = {0}, display_name = {0};
    for (int64_t at = span.start, least = 1; at < span.end;) {
        Bytes piece;
        if (!view(pass->source, at, span.end, least, &piece)) return false;
        Bytes body = piece;
        const uint8_t *done = body.at;
        for (Field field = {0}; body.at < body.end && read_field(&body, &field); done = body.at) {
            switch (field.tag) {
                case TAG(4, BYTES):
                    if (!(out ? fill_events(pass, out, field.body, &body) : count_events(pass, field.body, &body)))
                        return false;
                    break;
                case TAG(1, VARINT): id = (int64_t)field.value; break;
                case TAG(2, BYTES): name = (Text){PLACE(field.body)}; break;
                case TAG(3, VARINT): timestamp = (int64_t)field.value; break;
                case TAG(9, VARINT): duration = (int64_t)field.value; break;
                case TAG(10, VARINT): display_id = (int64_t)field.value; break;
                case TAG(11, BYTES): display_name = (Text){PLACE(field.body)}; break;
            }
        }
        /* What is left is a field that the piece cuts off, unless the line ends here too. */
        if (done < piece.end && position_of(pass->source, piece.end) == span.end) return false;
        at += done - piece.at;
        least = 2 * (piece.end - done) + 1;
    }
    return APPEND(&pass->result->headers, (int64_t)(pass->records - first_event), id, display_id,
                  timestamp, duration, name.start, name.length, display_name.start, display_name.length);
}

static bool add_child(Pass *pass, const Output *out, uint64_t id) {
    return !out ||
           APPEND(&pass->result->children, out->first_owner + (int64_t)pass->records, (int64_t)id);
}

static bool scan_event_metadata(Pass *pass, const Output *out, Bytes entry) {
    Bytes name = {entry.at, entry.at}, display_name = name, payload = name;
    int64_t previous = -1;
    EACH_FIELD(part, entry) {
        if (part.tag != TAG(2, BYTES)) continue;
        EACH_FIELD(field, part.body) {
            bool ok = true;
            switch (field.tag) {
                case TAG(2, BYTES): name = field.body; break;
                case TAG(3, BYTES): payload = field.body; break;
                case TAG(4, BYTES): display_name = field.body; break;
                case TAG(5, BYTES): ok = scan_any_stat(pass, out, field.body, &previous); break;
                case TAG(6, VARINT): ok = add_child(pass, out, field.value); break;
                case TAG(6, BYTES):
                    for (uint64_t id; ok && field.body.at < field.body.end;)
                        ok = read_varint(&field.body, 10, &id) && add_child(pass, out, id);
            }
            if (!ok) return false;
        }
    }
    pass->records++;
    return APPEND(&pass->result->headers, 1, PLACE(name), PLACE(display_name), PLACE(payload));
}

static bool scan_plane(Pass *pass, const Output *out, Bytes body) {
    int64_t id = 0, previous = -1;
    Bytes name = {body.at, body.at};
    EACH_FIELD(field, body) {
        if (field.tag == TAG(1, VARINT)) id = (int64_t)field.value;
        if (field.tag == TAG(2, BYTES)) name = field.body;
        if (field.tag == TAG(6, BYTES) && !scan_any_stat(pass, out, field.body, &previous)) return false;
    }
    pass->records++;
    return APPEND(&pass->result->headers, 1, id, PLACE(name));
}

bool scan(Source *source, Section section, const Span *spans, size_t count, const Output *output,
          Scan *result) {
    Pass pass = {.source = source, .result = result};
    result->symbols.data = source->read ? NULL : source->held.at;
    for (size_t i = 0; i < count; i++) {
        Span span = spans[i];
        if (span.plane != pass.plane) memset(pass.targets, 0, sizeof pass.targets);
        pass.plane = span.plane;
        if (span.plane < 0 || span.plane >= INT32_MAX || span.start < 0 || span.start > span.end) return false;
        if (section == LINES) {
            if (!scan_line(&pass, output, span)) return false;
            continue;
        }
        Bytes body;
        if (!view(source, span.start, span.end, span.end - span.start, &body)) return false;
        if (!(section == PLANES ? scan_plane : scan_event_metadata)(&pass, output, body)) return false;
    }
    return true;
}

void free_outline(Outline *result) {
    free(result->planes.cells);
    free(result->lines.cells);
    free(result->event_metadata.cells);
    free(result->stat_metadata.cells);
    free(result->notes.cells);
}

void free_scan(Scan *result) {
    free(result->headers.cells);
    free(result->children.cells);
    free(result->slots.cells);
    free_symbols(&result->stat_ids);
    free_symbols(&result->symbols);
}
