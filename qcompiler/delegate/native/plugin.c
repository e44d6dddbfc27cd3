// LiteRT's two entry points for an external delegate. Both call `qcompiler.delegate.external`.
// Python's functions are looked up at run time, so that any other host gets a message.

#if defined(_WIN32)
#include <windows.h>
#define SYMBOL(name) (void *)GetProcAddress(GetModuleHandleA("python3.dll"), name)
#else
#define _GNU_SOURCE
#include <dlfcn.h>
#define SYMBOL(name) dlsym(RTLD_DEFAULT, name)
#endif

#include <stddef.h>
#include <stdint.h>

#define PYTHON(result, name, ...) ((result (*)(__VA_ARGS__))SYMBOL(#name))

typedef unsigned long long Word;
typedef void (*Report)(const char *);

// Calls a function with as many words as `format` has. Returns 0 if Python could not.
static int call(const char *function, const char *format, const Word words[4], void **result) {
    if (!PYTHON(int, Py_IsInitialized, void) || !PYTHON(int, Py_IsInitialized, void)()) return 0;
    int lock = PYTHON(int, PyGILState_Ensure, void)();
    // A delegate may be destroyed while an exception is on its way.
    void *type, *value, *traceback;
    PYTHON(void, PyErr_Fetch, void **, void **, void **)(&type, &value, &traceback);
    void *module = PYTHON(void *, PyImport_ImportModule, const char *)("qcompiler.delegate.external");
    void *returned = NULL;
    if (module) {
        returned = PYTHON(void *, PyObject_CallMethod, void *, const char *, const char *, ...)(
            module, function, format, words[0], words[1], words[2], words[3]);
    }
    if (returned) *result = PYTHON(void *, PyLong_AsVoidPtr, void *)(returned);
    PYTHON(void, Py_DecRef, void *)(returned);
    PYTHON(void, Py_DecRef, void *)(module);
    PYTHON(void, PyErr_Restore, void *, void *, void *)(type, value, traceback);
    PYTHON(void, PyGILState_Release, int)(lock);
    return returned != NULL;
}

void *tflite_plugin_create_delegate(const char *const *keys, const char *const *values,
                                    size_t count, Report report) {
    const Word words[4] = {(uintptr_t)keys, (uintptr_t)values, count, (uintptr_t)report};
    void *delegate = NULL;
    if (!call("_create", "KKKK", words, &delegate) && report) {
        report("this delegate works only in a Python process that can import qcompiler");
    }
    return delegate;
}

void tflite_plugin_destroy_delegate(void *delegate) {
    const Word words[4] = {(uintptr_t)delegate};
    if (delegate) call("_destroy", "K", words, &delegate);
}
