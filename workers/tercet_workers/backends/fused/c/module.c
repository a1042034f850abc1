/* The Python module, described in _native.pyi. A model is a capsule, so it is freed only when no call holds
 * it. */
#include "rows.h"

#include <limits.h>

#include "kernels.h"

/* So that no int overflows. */
enum { MAX_SIZE = 1 << 24, MAX_HEADS = 1 << 12, MAX_EXPERTS = 1 << 12, MAX_THREADS = 1 << 12 };

static const char CAPSULE[] = "tercet.fused.Model";

static const Kernels *const KERNELS[] = {
#ifdef __x86_64__
    &avx512_kernels,
    &avx2_kernels,
#endif
    &portable_kernels,
    NULL,
};

static int to_model(PyObject *capsule, void *result) {
    return (*(Model **)result = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

/* A capsule's context is a view of the matrices that it has been lent. */
static void destroy(PyObject *capsule) {
    model_destroy(PyCapsule_GetPointer(capsule, CAPSULE));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Kernels *const *kernels = KERNELS; names && *kernels; kernels++) {
        if (!(*kernels)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*kernels)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static bool within(int64_t value, int64_t limit) { return 1 <= value && value <= limit; }

static const char *fault_in(const Config *c, const char *kinds, Py_ssize_t kind_count) {
    if (!within(c->threads, MAX_THREADS)) return "threads must be between 1 and 4096";
    if (!within(c->pages, INT_MAX)) return "there must be at least one page";
    if (!within(c->context, 1 << 30)) return "the context must be between 1 and 2^30";
    if (!within(c->window, c->context)) return "the window must be between 1 and the context";
    if (!within(c->heads, MAX_HEADS) || !within(c->kv_heads, c->heads) || c->heads % c->kv_heads) {
        return "there must be at most 4096 heads, a multiple of the KV heads";
    }
    if (!within((int64_t)c->heads * c->head_size, MAX_SIZE) || c->head_size % 2 ||
        !within(c->hidden, MAX_SIZE) || !within(c->layers, MAX_SIZE) || !within(c->mlp, MAX_SIZE) ||
        !within(c->vocabulary, MAX_SIZE)) {
        return "every dimension must be between 1 and 2^24, and the head size even";
    }
    if (kind_count != c->layers) return "each layer must have a kind";
    bool sparse = c->experts;
    for (int i = 0; i < c->layers; i++) sparse |= kinds[i] & SPARSE;
    if (sparse && !(within(c->experts, MAX_EXPERTS) && within(c->experts_per_token, c->experts) &&
                    within((int64_t)c->experts * c->expert_mlp, MAX_SIZE))) {
        return "there must be at most 4096 experts, no fewer than a token uses, whose sizes add up to at "
               "most 2^24";
    }
    if (!(c->score_scale > 0)) return "the scale of attention's scores must be above 0";
    return NULL;
}

static PyObject *create(PyObject *module, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"isa",
                            "layers",
                            "hidden",
                            "mlp",
                            "heads",
                            "kv_heads",
                            "head_size",
                            "vocabulary",
                            "context",
                            "pages",
                            "threads",
                            "tied",
                            "qk_norm",
                            "epsilon",
                            "int8",
                            "lent",
                            "kinds",
                            "window",
                            "embedding_scale",
                            "score_scale",
                            "rope_scale",
                            "residual_scale",
                            "experts",
                            "experts_per_token",
                            "expert_mlp",
                            "renormalize",
                            NULL};
    const char *isa, *kinds;
    Py_ssize_t kind_count;
    Config c = {0};
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "siiiiiiiiiippfppy#iffff|iiip", names, &isa,
                                     &c.layers, &c.hidden, &c.mlp, &c.heads, &c.kv_heads, &c.head_size,
                                     &c.vocabulary, &c.context, &c.pages, &c.threads, &c.tied, &c.qk_norm,
                                     &c.epsilon, &c.int8, &c.lent, &kinds, &kind_count, &c.window,
                                     &c.embedding_scale, &c.score_scale, &c.rope_scale, &c.residual_scale,
                                     &c.experts, &c.experts_per_token, &c.expert_mlp, &c.renormalize)) {
        return NULL;
    }
    const Kernels *const *kernels = KERNELS;
    while (*kernels && strcmp((*kernels)->name, isa)) kernels++;
    if (!*kernels || !(*kernels)->supported())
        return PyErr_Format(PyExc_ValueError, "this CPU lacks %s", isa);
    const char *fault = fault_in(&c, kinds, kind_count);
    if (fault) return PyErr_Format(PyExc_ValueError, "%s", fault);

    Model *model = model_create(&c, kinds, *kernels);
    if (!model) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(model, CAPSULE, destroy);
    if (!capsule) model_destroy(model);
    return capsule;
}

static PyObject *matrix_bytes(PyObject *module, PyObject *capsule) {
    Model *model;
    return to_model(capsule, &model) ? PyLong_FromSize_t(model->matrix_bytes) : NULL;
}

static bool check_idle(const Model *model) {
    if (model->running) PyErr_Format(PyExc_RuntimeError, "another thread is running a step");
    return !model->running;
}

static PyObject *lend(PyObject *module, PyObject *arguments) {
    Model *model;
    PyObject *capsule, *matrices, *view = NULL;
    Py_buffer data = {0};
    if (!PyArg_ParseTuple(arguments, "OO", &capsule, &matrices) || !to_model(capsule, &model)) return NULL;
    if (!check_idle(model)) return NULL;
    if (matrices != Py_None) {
        view = PyMemoryView_FromObject(matrices);
        if (view && !PyObject_GetBuffer(view, &data, PyBUF_SIMPLE)) {
            Py_buffer copy = data; /* The view keeps the memory. */
            PyBuffer_Release(&copy);
            if ((size_t)data.len != model->matrix_bytes || (uintptr_t)data.buf % 64) {
                PyErr_Format(PyExc_ValueError, "the matrices take %zu aligned bytes", model->matrix_bytes);
            }
        }
        if (PyErr_Occurred()) {
            Py_XDECREF(view);
            return NULL;
        }
    }
    PyObject *before = PyCapsule_GetContext(capsule);
    place_matrices(model, data.buf, !data.readonly);
    PyCapsule_SetContext(capsule, view);
    Py_XDECREF(before);
    return Py_NewRef(Py_None);
}

static PyObject *py_release_buffers(PyObject *module, PyObject *capsule) {
    Model *model;
    if (!to_model(capsule, &model) || !check_idle(model)) return NULL;
    release_buffers(model);
    return Py_NewRef(Py_None);
}

static PyObject *stored(bool fitted, const char *name, Py_buffer *data) {
    PyBuffer_Release(data);
    return fitted ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the data does not fit %s", name);
}

static PyObject *py_store_rows(PyObject *module, PyObject *arguments) {
    Model *model;
    const char *name;
    int layer, first, expert = 0;
    Py_buffer data;
    if (!PyArg_ParseTuple(arguments, "O&siiy*|i", to_model, &model, &name, &layer, &first, &data, &expert))
        return NULL;
    PyThreadState *python = PyEval_SaveThread();
    bool fitted = store_rows(model, name, layer, expert, first, data.buf, data.len);
    PyEval_RestoreThread(python);
    return stored(fitted, name, &data);
}

static PyObject *py_store_vector(PyObject *module, PyObject *arguments) {
    Model *model;
    const char *name;
    int layer;
    Py_buffer data;
    if (!PyArg_ParseTuple(arguments, "O&siy*", to_model, &model, &name, &layer, &data)) return NULL;
    return stored(store_vector(model, name, layer, data.buf, data.len), name, &data);
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    Model *model;
    PyObject *rows;
    int first, end;
    if (!PyArg_ParseTuple(arguments, "O&O!ii", to_model, &model, &PyTuple_Type, &rows, &first, &end))
        return NULL;
    int layers = model->config.layers;
    if (first < 0 || first >= end || end > layers) {
        return PyErr_Format(PyExc_ValueError, "cannot run layers %d to %d of %d", first, end, layers);
    }
    Step *step = read_step(model, rows);
    if (!step) return NULL;
    if (!model->matrices) PyErr_Format(PyExc_RuntimeError, "the weights are not loaded");
    if (!model->matrices || !check_idle(model)) {
        free_step(step);
        return NULL;
    }
    model->running = true;
    PyThreadState *python = PyEval_SaveThread();
    run_step(model, step, first, end);
    PyEval_RestoreThread(python);
    model->running = false;
    PyObject *samples = end == layers ? write_samples(step) : PyList_New(0);
    free_step(step);
    return samples;
}

/* For one of the last step's tokens, in the last layer with experts that ran. Another implementation that is
 * given these can be compared with this one even where rounding decided between two experts. */
static PyObject *chosen_experts(PyObject *module, PyObject *arguments) {
    Model *model;
    int token;
    if (!PyArg_ParseTuple(arguments, "O&i", to_model, &model, &token) || !check_idle(model)) return NULL;
    if (token < 0 || token >= MAX_STEP_TOKENS)
        return PyErr_Format(PyExc_ValueError, "a step has no token %d", token);
    const int count = model->choices ? model->config.experts_per_token : 0;
    PyObject *experts = PyList_New(count);
    for (int i = 0; experts && i < count; i++) {
        PyObject *expert = PyLong_FromLong(model->choices[token * count + i].expert);
        if (!expert || PyList_SetItem(experts, i, expert)) Py_CLEAR(experts);
    }
    return experts;
}

/* A number too large to hold becomes the largest, and so is refused like any other page that is not there. */
static int to_page(PyObject *number, void *result) {
    return (*(Py_ssize_t *)result = PyNumber_AsSsize_t(number, NULL)) != -1 || !PyErr_Occurred();
}

static bool check_page(const Model *model, Py_ssize_t page, size_t bytes) {
    if (page < 0 || page >= model->config.pages) {
        PyErr_Format(PyExc_ValueError, "page %zd is not between 0 and %d", page, model->config.pages - 1);
    } else if (bytes != wire_page_bytes(model)) {
        PyErr_Format(PyExc_ValueError, "a page has %zu bytes, not %zu", wire_page_bytes(model), bytes);
    }
    return !PyErr_Occurred();
}

static PyObject *py_export_page(PyObject *module, PyObject *arguments) {
    Model *model;
    Py_ssize_t page;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_model, &model, to_page, &page)) return NULL;
    if (!check_page(model, page, wire_page_bytes(model))) return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, wire_page_bytes(model));
    if (!bytes) return NULL;
    char *wire = PyBytes_AsString(bytes);
    PyThreadState *python = PyEval_SaveThread();
    export_page(model, (int)page, wire);
    PyEval_RestoreThread(python);
    return bytes;
}

static PyObject *py_import_page(PyObject *module, PyObject *arguments) {
    Model *model;
    Py_ssize_t page;
    Py_buffer data;
    if (!PyArg_ParseTuple(arguments, "O&O&y*", to_model, &model, to_page, &page, &data)) return NULL;
    bool valid = check_page(model, page, data.len);
    if (valid) {
        PyThreadState *python = PyEval_SaveThread();
        import_page(model, (int)page, data.buf);
        PyEval_RestoreThread(python);
    }
    PyBuffer_Release(&data);
    return valid ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"create", (PyCFunction)(void (*)(void))create, METH_VARARGS | METH_KEYWORDS, NULL},
    {"matrix_bytes", matrix_bytes, METH_O, NULL},
    {"lend", lend, METH_VARARGS, NULL},
    {"release_buffers", py_release_buffers, METH_O, NULL},
    {"store_rows", py_store_rows, METH_VARARGS, NULL},
    {"store_vector", py_store_vector, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"chosen_experts", chosen_experts, METH_VARARGS, NULL},
    {"export_page", py_export_page, METH_VARARGS, NULL},
    {"import_page", py_import_page, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddIntMacro(module, MAX_STEP_TOKENS) || PyModule_AddIntMacro(module, MAX_STEP_SAMPLES) ||
         PyModule_AddIntMacro(module, LAYOUT_VERSION) || PyModule_AddIntMacro(module, NO_ROPE) ||
         PyModule_AddIntMacro(module, SPARSE) || PyModule_AddIntMacro(module, SLIDING))) {
        Py_CLEAR(module);
    }
    return module;
}
