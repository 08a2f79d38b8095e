/* The Python face of the scanner: stable ABI, and the GIL released while it works. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>

#ifndef _WIN32
#include <unistd.h>
#endif

#include "highway.h"
#include "nest.h"
#include "scan.h"
#include "tally.h"

static Bytes bytes_of(const Py_buffer *buffer) {
    return (Bytes){buffer->buf, (const uint8_t *)buffer->buf + buffer->len};
}

static bool read_file(int file, int64_t start, uint8_t *out, size_t length) {
#ifndef _WIN32
    while (length) {
        ssize_t count = pread(file, out, length < 1 << 30 ? length : 1 << 30, (off_t)start);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) break;
        out += count, start += count, length -= (size_t)count;
    }
#endif
    return !length;
}

typedef struct {
    Source source;
    Py_buffer buffer;
} Data;

static void release(Data *data) {
    free(data->source.buffer);
    PyBuffer_Release(&data->buffer);
}

/* Converts an argument: bytes, or a file as (descriptor, size, size of a piece). */
static int data_of(PyObject *object, void *address) {
    Data *data = address;
    if (!object) {
        release(data); /* a later argument was refused */
    } else if (PyTuple_Check(object)) {
        int file;
        long long size, piece;
        if (!PyArg_ParseTuple(object, "iLL", &file, &size, &piece)) return 0;
        data->source = (Source){.size = size, .read = read_file, .file = file, .piece = piece};
    } else {
        if (PyObject_GetBuffer(object, &data->buffer, PyBUF_SIMPLE) < 0) return 0;
        data->source = in_memory(bytes_of(&data->buffer));
    }
    return Py_CLEANUP_SUPPORTED;
}

/* The tables as a tuple of bytes, or the reason why there are none. */
static PyObject *tables_or_error(bool ok, const Rows *const *tables, Py_ssize_t count) {
    if (!ok) {
        for (Py_ssize_t i = 0; i < count; i++)
            if (tables[i]->out_of_memory) return PyErr_NoMemory();
        PyErr_SetString(PyExc_ValueError, "malformed XSpace");
        return NULL;
    }
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *cells = PyBytes_FromStringAndSize((const char *)tables[i]->cells,
                                                    (Py_ssize_t)(tables[i]->size * sizeof(int64_t)));
        if (!cells || PyTuple_SetItem(tuple, i, cells) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *py_outline(PyObject *module, PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    Outline found = {0};
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = outline(bytes_of(&data), &found);
    PyEval_RestoreThread(thread);
    const Rows *tables[] = {&found.planes, &found.lines, &found.event_metadata,
                            &found.stat_metadata, &found.notes};
    PyObject *result = tables_or_error(ok, tables, 5);
    free_outline(&found);
    PyBuffer_Release(&data);
    return result;
}

static PyObject *py_find_lines(PyObject *module, PyObject *args) {
    Data data = {0};
    if (!PyArg_ParseTuple(args, "O&", data_of, &data)) return NULL;
    Rows planes = {0}, lines = {0};
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = find_lines(&data.source, &planes, &lines);
    PyEval_RestoreThread(thread);
    PyObject *result = tables_or_error(ok, (const Rows *[]){&planes, &lines}, 2);
    free(planes.cells);
    free(lines.cells);
    release(&data);
    return result;
}

static size_t least(Py_ssize_t a, Py_ssize_t b) { return (size_t)(a < b ? a : b); }

static PyObject *py_scan(PyObject *module, PyObject *args) {
    enum { SPANS, METADATA, OFFSETS, DURATIONS, AGGREGATED, OWNERS, KINDS, BITS, SLOTS, COLUMNS, ALL };
    Py_buffer in[ALL] = {0};
    Data data = {0};
    int section;
    unsigned int first_owner = 0;
    if (!PyArg_ParseTuple(args, "O&iy*|(w*w*w*w*)(w*w*w*)y*w*I", data_of, &data, &section, &in[SPANS],
                          &in[METADATA], &in[OFFSETS], &in[DURATIONS], &in[AGGREGATED], &in[OWNERS],
                          &in[KINDS], &in[BITS], &in[SLOTS], &in[COLUMNS], &first_owner))
        return NULL;
    Output output = {
        .event_count = least((Py_ssize_t)least(in[METADATA].len / 4, in[AGGREGATED].len),
                             (Py_ssize_t)least(in[OFFSETS].len, in[DURATIONS].len) / 8),
        .stat_count = (size_t)in[BITS].len / 8,
        .owner_count = (size_t)in[OWNERS].len / 4,
        .kind_count = (size_t)in[KINDS].len,
        .slot_count = (size_t)in[SLOTS].len / 8,
        .column_count = (size_t)in[COLUMNS].len / sizeof(Column),
        .metadata = in[METADATA].buf,
        .offsets = in[OFFSETS].buf,
        .durations = in[DURATIONS].buf,
        .aggregated = in[AGGREGATED].buf,
        .owners = in[OWNERS].buf,
        .kinds = in[KINDS].buf,
        .bits = in[BITS].buf,
        .column_of_slot = in[SLOTS].buf,
        .columns = in[COLUMNS].buf,
        .first_owner = first_owner,
    };
    Scan found = {0};
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = scan(&data.source, (Section)section, in[SPANS].buf,
                   (size_t)in[SPANS].len / sizeof(Span), in[COLUMNS].obj ? &output : NULL, &found);
    PyEval_RestoreThread(thread);
    const Rows *tables[] = {&found.headers, &found.children, &found.slots, &found.symbols.rows};
    found.slots.out_of_memory |= found.stat_ids.rows.out_of_memory;
    PyObject *result = tables_or_error(ok, tables, 4);
    free_scan(&found);
    release(&data);
    for (int i = 0; i < ALL; i++) PyBuffer_Release(&in[i]);
    return result;
}

static PyObject *py_gather(PyObject *module, PyObject *args) {
    Data data = {0};
    Py_buffer spans, out;
    if (!PyArg_ParseTuple(args, "O&y*w*", data_of, &data, &spans, &out)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = gather(&data.source, spans.buf, (size_t)spans.len / 16, out.buf, out.len);
    PyEval_RestoreThread(thread);
    release(&data);
    PyBuffer_Release(&spans);
    PyBuffer_Release(&out);
    return tables_or_error(ok, NULL, 0);
}

static PyObject *py_highway_hash(PyObject *module, PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    uint64_t hash = highway_hash(bytes_of(&data));
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLongLong(hash);
}

/* Calls a function of nest.h on two columns and its output. */
static PyObject *nested(PyObject *args, Nesting (*pass)(const int64_t *, const int64_t *, size_t, int64_t *)) {
    Py_buffer starts, others, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &starts, &others, &out)) return NULL;
    size_t count = least((Py_ssize_t)least(starts.len, others.len), out.len) / 8;
    PyThreadState *thread = PyEval_SaveThread();
    Nesting found = pass(starts.buf, others.buf, count, out.buf);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&others);
    PyBuffer_Release(&out);
    return PyLong_FromLong(found);
}

static PyObject *py_self_times(PyObject *module, PyObject *args) { return nested(args, self_times); }

static PyObject *py_parents(PyObject *module, PyObject *args) { return nested(args, parents); }

/* Releases the arguments of a function of tally.h, and gives None or its error. */
static PyObject *none_or_error(bool ok, Py_buffer *arguments, int count) {
    for (int i = 0; i < count; i++) PyBuffer_Release(&arguments[i]);
    if (ok) Py_RETURN_NONE;
    PyErr_SetString(PyExc_IndexError, "a row is past the end of its table");
    return NULL;
}

static PyObject *py_look_up(PyObject *module, PyObject *args) {
    enum { TABLE, ROWS, OUT, ALL };
    Py_buffer in[ALL];
    if (!PyArg_ParseTuple(args, "y*y*w*", &in[TABLE], &in[ROWS], &in[OUT])) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = look_up(in[TABLE].buf, (size_t)in[TABLE].len / 4, in[ROWS].buf,
                      least(in[ROWS].len, in[OUT].len) / 4, in[OUT].buf);
    PyEval_RestoreThread(thread);
    return none_or_error(ok, in, ALL);
}

static PyObject *py_first_uses(PyObject *module, PyObject *args) {
    enum { FIRST, ROWS, ALL };
    Py_buffer in[ALL];
    if (!PyArg_ParseTuple(args, "w*y*", &in[FIRST], &in[ROWS])) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = first_uses(in[FIRST].buf, (size_t)in[FIRST].len / 4, in[ROWS].buf, (size_t)in[ROWS].len / 4);
    PyEval_RestoreThread(thread);
    return none_or_error(ok, in, ALL);
}

static PyObject *py_add_times(PyObject *module, PyObject *args) {
    enum { TALLIES, ROWS, TIMES, SELF_TIMES, ALL };
    Py_buffer in[ALL];
    if (!PyArg_ParseTuple(args, "w*y*y*y*", &in[TALLIES], &in[ROWS], &in[TIMES], &in[SELF_TIMES])) return NULL;
    size_t count = least(in[ROWS].len / 4, (Py_ssize_t)least(in[TIMES].len, in[SELF_TIMES].len) / 8);
    PyThreadState *thread = PyEval_SaveThread();
    bool ok = add_times(in[TALLIES].buf, (size_t)in[TALLIES].len / sizeof(Tally), in[ROWS].buf, in[TIMES].buf,
                        in[SELF_TIMES].buf, count);
    PyEval_RestoreThread(thread);
    return none_or_error(ok, in, ALL);
}

static PyMethodDef methods[] = {
    {"outline", py_outline, METH_VARARGS, "Find the planes, lines and metadata entries."},
    {"find_lines", py_find_lines, METH_VARARGS, "Find the planes and lines, in a file too."},
    {"scan", py_scan, METH_VARARGS, "Count the records in some spans, or fill arrays with them."},
    {"gather", py_gather, METH_VARARGS, "Copy (start, length) spans, end to end, into a buffer."},
    {"highway_hash", py_highway_hash, METH_VARARGS, "The hash of a Riegeli header or chunk."},
    {"self_times", py_self_times, METH_VARARGS, "The self times of intervals in nesting order."},
    {"parents", py_parents, METH_VARARGS, "The parents of intervals in nesting order."},
    {"look_up", py_look_up, METH_VARARGS, "Write the values of a table at some rows."},
    {"first_uses", py_first_uses, METH_VARARGS, "Write where each row of a table is first referred to."},
    {"add_times", py_add_times, METH_VARARGS, "Add times to the tallies of their rows."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
