// ggml aborts the process when an assertion fails. Calls made through a guard return instead, and
// leave a message.
#include <cstdio>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "internal.h"

namespace {

// A thread's strings are never destroyed, since under MinGW their storage is freed before their destructors run.
thread_local bool          assertions_throw = false;
thread_local bool          has_error        = false;
thread_local std::string & error_message    = *new std::string;
thread_local std::string & logged_errors    = *new std::string;  // CUDA logs the cause, then aborts with "CUDA error"

// Throws to the guard, if there is one. If this returns, ggml ends the process.
void on_abort(const char * text) {
    if (assertions_throw) throw std::runtime_error(logged_errors + text);
    fprintf(stderr, "%s%s\n", logged_errors.c_str(), text);
}

// Messages wait here for Python's logger. A callback would not do: ggml also logs while the process
// exits, which is also why these are never destroyed.
constexpr size_t max_log_bytes = 1 << 16;
std::mutex &     log_mutex     = *new std::mutex;
std::string &    unread_log    = *new std::string;

// Keeps errors for on_abort, and every message for sdrt_take_log.
void on_log(ggml_log_level level, const char * text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) logged_errors += text;
    std::lock_guard<std::mutex> lock(log_mutex);
    if (unread_log.size() > max_log_bytes) unread_log.clear();
    unread_log += text;
}

// guard<f>::call has f's signature. It calls f, and on an assertion keeps the message and returns 0.
template <auto function> struct guard;

template <typename Result, typename... Arguments, Result (*function)(Arguments...)>
struct guard<function> {
    static Result call(Arguments... arguments) {
        sdrt::throwing_scope scope(true);
        logged_errors.clear();
        try {
            return function(arguments...);
        } catch (const std::exception & error) {
            error_message = error.what();
            has_error     = true;
            return Result();
        }
    }
};

struct named_guard {
    const char * name;
    void *       function;
};

// builder/declarations.py writes guarded.inc, with a GUARD line for each function.
const named_guard guards[] = {
#define GUARD(name) { #name, reinterpret_cast<void *>(&guard<&name>::call) },
#include "guarded.inc"
};

}  // namespace

sdrt::throwing_scope::throwing_scope(bool throwing) : previous(assertions_throw) {
    assertions_throw = throwing;
}

sdrt::throwing_scope::~throwing_scope() {
    assertions_throw = previous;
}

void sdrt_install_handlers(void) {
    ggml_set_abort_callback(on_abort);
    ggml_log_set(on_log, nullptr);
}

const char * sdrt_take_log(void) {
    thread_local std::string &  taken = *new std::string;
    std::lock_guard<std::mutex> lock(log_mutex);
    if (unread_log.empty()) return nullptr;
    taken = unread_log;
    unread_log.clear();
    return taken.c_str();
}

void * sdrt_guarded(const char * name) {
    for (const named_guard & entry : guards) {
        if (strcmp(entry.name, name) == 0) return entry.function;
    }
    return nullptr;
}

const char * sdrt_take_error(void) {
    if (!has_error) return nullptr;
    has_error = false;
    return error_message.c_str();
}
