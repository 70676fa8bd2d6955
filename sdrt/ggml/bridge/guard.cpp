// ggml aborts the process when an assertion fails. Calls made through a guard return instead, and leave a message.
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "internal.h"

namespace {

thread_local bool        throws = false;
thread_local bool        failed = false;
thread_local std::string message;
thread_local std::string logged;  // CUDA logs the cause, then aborts with a bare "CUDA error"

void on_abort(const char * text) {
    if (throws) throw std::runtime_error(logged + text);
    fprintf(stderr, "%s%s\n", logged.c_str(), text);
}

void on_log(ggml_log_level level, const char * text, void * verbose) {
    if (level == GGML_LOG_LEVEL_ERROR) logged += text;
    if (verbose) fputs(text, stderr);
}

template <auto function> struct guard;

template <typename Result, typename... Arguments, Result (*function)(Arguments...)> struct guard<function> {
    static Result call(Arguments... arguments) {
        sdrt::throwing_scope scope(true);
        logged.clear();
        try {
            return function(arguments...);
        } catch (const std::exception & error) {
            message = error.what();
            failed  = true;
            return Result();
        }
    }
};

const struct {
    const char * name;
    void *       function;
} guarded[] = {
#define GUARD(name) { #name, reinterpret_cast<void *>(&guard<&name>::call) },
#include "guarded.inc"
};

}  // namespace

sdrt::throwing_scope::throwing_scope(bool throwing) : before(throws) {
    throws = throwing;
}

sdrt::throwing_scope::~throwing_scope() {
    throws = before;
}

void sdrt_install_handlers(bool verbose) {
    ggml_set_abort_callback(on_abort);
    ggml_log_set(on_log, verbose ? stderr : nullptr);
}

void * sdrt_guarded(const char * name) {
    for (const auto & entry : guarded) {
        if (strcmp(entry.name, name) == 0) return entry.function;
    }
    return nullptr;
}

const char * sdrt_take_error(void) {
    if (!failed) return nullptr;
    failed = false;
    return message.c_str();
}
