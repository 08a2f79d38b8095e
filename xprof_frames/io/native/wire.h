/* Protobuf's wire format, bounds-checked. Accepts what protobuf's own parser accepts. */
#ifndef XPROF_FRAMES_WIRE_H
#define XPROF_FRAMES_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define HOT static inline __attribute__((always_inline))
#else
#define HOT static inline
#endif

enum { VARINT = 0, FIXED64 = 1, BYTES = 2, GROUP_START = 3, GROUP_END = 4, FIXED32 = 5 };
enum { MAX_GROUP_DEPTH = 100 };
#define TAG(number, type) ((number) << 3 | (type))

typedef struct {
    const uint8_t *at, *end;
} Bytes;

typedef struct {
    uint64_t tag;
    uint64_t value; /* of a number */
    Bytes body;     /* of a string or message */
} Field;

HOT bool read_varint(Bytes *in, int most_bytes, uint64_t *value) {
    const uint8_t *at = in->at;
    if (at < in->end && *at < 0x80) {
        *value = *at;
        in->at = at + 1;
        return true;
    }
    uint64_t result = 0;
    for (int shift = 0; shift < 7 * most_bytes && at < in->end; shift += 7) {
        uint64_t byte = *at++;
        result |= (byte & 0x7f) << shift;
        if (byte < 0x80) {
            *value = result;
            in->at = at;
            return true;
        }
    }
    return false;
}

HOT bool read_fixed(Bytes *in, int size, uint64_t *value) {
    if (in->end - in->at < size) return false;
    *value = 0;
    for (int i = 0; i < size; i++) *value |= (uint64_t)*in->at++ << 8 * i;
    return true;
}

HOT bool read_tag(Bytes *in, Field *field) {
    return read_varint(in, 5, &field->tag) && field->tag >= 8 && field->tag <= UINT32_MAX;
}

HOT bool read_value(Bytes *in, Field *field) {
    if ((field->tag & 7) == VARINT) return read_varint(in, 10, &field->value);
    if ((field->tag & 7) == BYTES) {
        if (!read_varint(in, 5, &field->value)) return false;
        if (field->value > (uint64_t)(in->end - in->at)) return false;
        field->body = (Bytes){in->at, in->at + field->value};
        in->at = field->body.end;
        return true;
    }
    if ((field->tag & 7) == FIXED64) return read_fixed(in, 8, &field->value);
    return (field->tag & 7) == FIXED32 && read_fixed(in, 4, &field->value);
}

/* Returns the position after the group, or NULL. Takes `in` by value, so that the hot loops
 * can keep theirs in registers. */
static const uint8_t *skip_group(Bytes in, uint64_t start_tag, int depth) {
    Field field;
    while (depth < MAX_GROUP_DEPTH && read_tag(&in, &field)) {
        if (field.tag == start_tag + 1) return in.at;
        if ((field.tag & 7) == GROUP_START) {
            if (!(in.at = skip_group(in, field.tag, depth + 1))) break;
        } else if (!read_value(&in, &field)) {
            break;
        }
    }
    return NULL;
}

HOT bool read_field(Bytes *in, Field *field) {
    if (!read_tag(in, field)) return false;
    if ((field->tag & 7) != GROUP_START) return read_value(in, field);
    return (in->at = skip_group(*in, field->tag, 0)) != NULL;
}

/* Runs the statement after it for each field, or returns false from the caller. */
#define EACH_FIELD(field, in)                   \
    for (Field field = {0}; (in).at < (in).end;) \
        if (!read_field(&(in), &field))          \
            return false;                        \
        else

#endif
