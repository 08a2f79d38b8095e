/* Protobuf's wire format, bounds-checked. Accepts what protobuf's own parser accepts. */
#ifndef XPROF_FRAMES_WIRE_H
#define XPROF_FRAMES_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define HOT static inline __attribute__((always_inline))
#define APART static __attribute__((noinline, unused)) /* keeps a rare path out of a hot loop */
#else
#define HOT static inline
#define APART static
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

/* How far past a message `take_varint` may look. Its callers check bounds once, after several fields. */
enum { SLACK = 32 };

/* Reads the field `tag` without a loop, if it comes next and is a varint of up to 8 bytes. Gives the
 * position after it, or else `at`. */
HOT const uint8_t *take_varint(const uint8_t *at, uint8_t tag, uint64_t *value) {
#if defined(__GNUC__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    uint64_t word;
    memcpy(&word, at + 1, 8);
    uint64_t stops = ~word & 0x8080808080808080u;
    if (*at != tag || !stops) return at;
    word &= stops ^ (stops - 1);
    word = (word & 0x007f007f007f007fu) | (word & 0x7f007f007f007f00u) >> 1;
    word = (word & 0x00003fff00003fffu) | (word & 0x3fff00003fff0000u) >> 2;
    *value = (word & 0x000000000fffffffu) | (word & 0x0fffffff00000000u) >> 4;
    return at + 2 + (unsigned)__builtin_ctzll(stops) / 8;
#else
    return at;
#endif
}

/* Reads the field `tag` if it comes next and is a message of under 128 bytes. */
HOT bool take_short_bytes(Bytes *in, uint8_t tag, Bytes *body) {
    const uint8_t *at = in->at;
    if (in->end - at < 2 || at[0] != tag || at[1] >= 0x80 || at[1] > in->end - at - 2) return false;
    *body = (Bytes){at + 2, at + 2 + at[1]};
    in->at = body->end;
    return true;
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
