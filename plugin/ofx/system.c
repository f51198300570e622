/* Processes, pipes and shared memory, for POSIX and for Windows. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define MEMORY_BYTES ((size_t)CONNECTION_COUNT * BUFFER_BYTES)
#define PIPE_COUNT (2 * CONNECTION_COUNT)
#define EXIT_TIMEOUT_MS 500 /* from closing a worker's pipes to killing it */

void acquire_lock(atomic_bool *lock) {
    while (atomic_exchange(lock, true)) sleep_millisecond();
}

/* Write `directory`/`name` to `path`, with `home` for a leading "~" component. */
static void join_path(char *path, size_t size, const char *home, const char *directory,
                      const char *name) {
    bool is_home = home && directory[0] == '~' && strchr("/\\", directory[1]);
    snprintf(path, size, "%s%s/%s", is_home ? home : "", directory + is_home, name);
}

#ifdef _WIN32
#include <windows.h>

bool is_file(const char *directory, const char *name) {
    char path[4096];
    wchar_t wide_path[4096];
    join_path(path, sizeof path, getenv("USERPROFILE"), directory, name);
    return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide_path, 4096) &&
           GetFileAttributesW(wide_path) != INVALID_FILE_ATTRIBUTES;
}

const char *get_python_path(void) {
    static _Thread_local char path[4 * MAX_PATH];
    wchar_t override[MAX_PATH];
    DWORD length = GetEnvironmentVariableW(L"CLEANPLATE_PYTHON", override, MAX_PATH);
    if (!length || length >= MAX_PATH) return PYTHON_PATH;
    WideCharToMultiByte(CP_UTF8, 0, override, -1, path, sizeof path, NULL, NULL);
    return path;
}

/* Return an inheritable duplicate of the host's stderr, or NULL if it has none. */
static HANDLE duplicate_stderr(void) {
    HANDLE self = GetCurrentProcess(), original = GetStdHandle(STD_ERROR_HANDLE), duplicate;
    if (!original || original == INVALID_HANDLE_VALUE) return NULL;
    bool ok = DuplicateHandle(self, original, self, &duplicate, 0, TRUE, DUPLICATE_SAME_ACCESS);
    return ok ? duplicate : NULL;
}

bool start_worker(Worker *worker, const char *node_name) {
    static atomic_int worker_count;
    char mapping_name[64], command[8 * MAX_PATH];
    wchar_t wide_command[8 * MAX_PATH];
    wsprintfA(mapping_name, "cleanplate-%lu-%d", GetCurrentProcessId(), ++worker_count);
    HANDLE mapping = CreateFileMappingA(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE, 0, MEMORY_BYTES,
                                        mapping_name);
    char *memory = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, 0);
    worker->mapping = (intptr_t)mapping;
    wsprintfA(command, "\"%s\" -I -m " WORKER_MODULE " " BUILD_ID " %s %s", get_python_path(),
              node_name, mapping_name);

    HANDLE error_output = duplicate_stderr();
    HANDLE inherited[PIPE_COUNT + 1] = {[PIPE_COUNT] = error_output};
    int inherited_count = PIPE_COUNT + (error_output != NULL);
    bool ok = memory;
    for (int index = 0; index < CONNECTION_COUNT; index++) {
        HANDLE write_pipe = NULL, read_pipe = NULL, *worker_ends = inherited + 2 * index;
        ok &= CreatePipe(&worker_ends[0], &write_pipe, NULL, 0) &&
              CreatePipe(&read_pipe, &worker_ends[1], NULL, 0);
        worker->connections[index] = (Connection){(intptr_t)write_pipe, (intptr_t)read_pipe, 0,
                                                  memory + index * BUFFER_BYTES};
    }
    for (int index = 0; index < PIPE_COUNT; index++) {
        SetHandleInformation(inherited[index], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
        wsprintfA(command + strlen(command), " %lu", HandleToULong(inherited[index]));
    }
    MultiByteToWideChar(CP_UTF8, 0, command, -1, wide_command, 8 * MAX_PATH);

    /* The handle list prevents the worker from inheriting the host's other handles. */
    void *attributes[32];
    SIZE_T attribute_bytes = sizeof attributes;
    STARTUPINFOEXW startup = {
        .StartupInfo = {.cb = sizeof startup,
                        .dwFlags = error_output ? STARTF_USESTDHANDLES : 0,
                        .hStdOutput = error_output,
                        .hStdError = error_output},
        .lpAttributeList = (void *)attributes};
    PROCESS_INFORMATION child;
    if (ok && InitializeProcThreadAttributeList(startup.lpAttributeList, 1, 0, &attribute_bytes)) {
        UpdateProcThreadAttribute(startup.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST,
                                  inherited, inherited_count * sizeof *inherited, NULL, NULL);
        /* A console handle is valid only in a process that is attached to the same console. */
        DWORD console_mode, flags = EXTENDED_STARTUPINFO_PRESENT;
        if (!GetConsoleMode(error_output, &console_mode)) flags |= CREATE_NO_WINDOW;
        if (CreateProcessW(NULL, wide_command, NULL, NULL, TRUE, flags, NULL, NULL,
                           &startup.StartupInfo, &child)) {
            worker->process = (intptr_t)child.hProcess;
            CloseHandle(child.hThread);
        }
        DeleteProcThreadAttributeList(startup.lpAttributeList);
    }
    for (int index = 0; index < inherited_count; index++) CloseHandle(inherited[index]);
    return worker->process;
}

bool is_worker_alive(Worker *worker) {
    return worker->process && WaitForSingleObject((HANDLE)worker->process, 0) == WAIT_TIMEOUT;
}

void kill_worker(Worker *worker) { TerminateProcess((HANDLE)worker->process, 1); }

void stop_worker(Worker *worker) {
    for (int index = 0; index < CONNECTION_COUNT; index++) {
        CloseHandle((HANDLE)worker->connections[index].write_pipe);
        CloseHandle((HANDLE)worker->connections[index].read_pipe);
    }
    if (worker->process) {
        if (WaitForSingleObject((HANDLE)worker->process, EXIT_TIMEOUT_MS)) kill_worker(worker);
        CloseHandle((HANDLE)worker->process);
    }
    UnmapViewOfFile(worker->connections[0].memory);
    CloseHandle((HANDLE)worker->mapping);
}

bool send_message(Connection *connection, const Message *message) {
    DWORD byte_count;
    return WriteFile((HANDLE)connection->write_pipe, message, sizeof *message, &byte_count, NULL);
}

int receive_message(Connection *connection, Message *message, int timeout_ms) {
    /* An anonymous pipe cannot be waited on. Spin first: most replies take less than a sleep. */
    enum { SPIN_COUNT = 2000 };
    HANDLE pipe = (HANDLE)connection->read_pipe;
    ULONGLONG deadline = GetTickCount64() + timeout_ms;
    for (int attempt = 0; GetTickCount64() < deadline; attempt++) {
        DWORD byte_count;
        if (!PeekNamedPipe(pipe, NULL, 0, NULL, &byte_count, NULL)) return -1;
        if (byte_count >= sizeof *message)
            return ReadFile(pipe, message, sizeof *message, &byte_count, NULL) ? 1 : -1;
        Sleep(attempt > SPIN_COUNT);
    }
    return 0;
}

void sleep_millisecond(void) { Sleep(1); }

void *load_opengl_function(const char *name) {
    return (void *)GetProcAddress(GetModuleHandleA("opengl32.dll"), name);
}

#else
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define INHERITED_COUNT (1 + PIPE_COUNT) /* the shared memory, then two pipes per connection */

#ifdef __APPLE__
#include <crt_externs.h>
#define environ (*_NSGetEnviron())
#define OPENGL_LIBRARY "/System/Library/Frameworks/OpenGL.framework/OpenGL"
#define SPAWN_FLAGS POSIX_SPAWN_CLOEXEC_DEFAULT

static int create_pipe(int ends[2]) {
    return pipe(ends) || fcntl(ends[0], F_SETFD, FD_CLOEXEC) || fcntl(ends[1], F_SETFD, FD_CLOEXEC);
}

static int create_anonymous_memory(void) {
    char name[32];
    snprintf(name, sizeof name, "/cleanplate-%08x", arc4random());
    int descriptor = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (descriptor >= 0) shm_unlink(name);
    return descriptor;
}
#else
#include <sys/syscall.h>
#define OPENGL_LIBRARY "libGL.so.1"
#define SPAWN_FLAGS POSIX_SPAWN_USEVFORK /* a host's address space is too large to fork */

static int create_pipe(int ends[2]) { return pipe2(ends, O_CLOEXEC); }

/* glibc has no wrapper for memfd_create before 2.27. The flag is MFD_CLOEXEC. */
static int create_anonymous_memory(void) { return syscall(SYS_memfd_create, "cleanplate", 1); }
#endif

bool is_file(const char *directory, const char *name) {
    char path[4096];
    join_path(path, sizeof path, getenv("HOME"), directory, name);
    return !access(path, F_OK);
}

const char *get_python_path(void) {
    const char *override = getenv("CLEANPLATE_PYTHON");
    return override && *override ? override : PYTHON_PATH;
}

/* Return the environment without the host's loader and Python variables. The caller frees it. */
static char **filter_environment(void) {
    size_t count = 0;
    while (environ[count]) count++;
    char **filtered = calloc(count + 1, sizeof *filtered), **next = filtered;
    for (size_t index = 0; filtered && index < count; index++) {
        char *entry = environ[index];
        if (strncmp(entry, "LD_", 3) && strncmp(entry, "DYLD_", 5) && strncmp(entry, "PYTHON", 6))
            *next++ = entry;
    }
    return filtered;
}

/* Return the child's process id, or 0. It inherits `descriptors` as 3, 4, 5 and so on. */
static pid_t spawn_process(const char *node_name, const int descriptors[INHERITED_COUNT]) {
    _Static_assert(INHERITED_COUNT == 5, "the command lists each inherited descriptor");
    const char *command[] = {get_python_path(), "-I", "-m", WORKER_MODULE, BUILD_ID, node_name,
                             "3", "4", "5", "6", "7", NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    sigset_t no_signals;
    sigemptyset(&no_signals);
    posix_spawnattr_setsigmask(&attributes, &no_signals);
    posix_spawnattr_setflags(&attributes, SPAWN_FLAGS | POSIX_SPAWN_SETSIGMASK);
    int duplicates[INHERITED_COUNT]; /* above the target range, so that no dup2 overwrites one */
    for (int index = 0; index < INHERITED_COUNT; index++) {
        duplicates[index] = fcntl(descriptors[index], F_DUPFD_CLOEXEC, 3 + INHERITED_COUNT);
        posix_spawn_file_actions_adddup2(&actions, duplicates[index], 3 + index);
    }
    posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
#ifdef __APPLE__
    posix_spawn_file_actions_addinherit_np(&actions, 1);
    posix_spawn_file_actions_addinherit_np(&actions, 2);
#endif
    char **environment = filter_environment();
    pid_t process = 0;
    if (posix_spawn(&process, command[0], &actions, &attributes, (char **)command, environment))
        process = 0;
    free(environment);
    for (int index = 0; index < INHERITED_COUNT; index++) close(duplicates[index]);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return process;
}

bool start_worker(Worker *worker, const char *node_name) {
    int descriptors[INHERITED_COUNT] = {create_anonymous_memory()};
    char *memory = MAP_FAILED;
    if (!ftruncate(descriptors[0], MEMORY_BYTES))
        memory = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptors[0], 0);
    bool ok = memory != MAP_FAILED;
    worker->mapping = ok ? (intptr_t)memory : 0;
    for (int index = 0; index < CONNECTION_COUNT; index++) {
        int to_worker[2] = {-1, -1}, from_worker[2] = {-1, -1};
        ok = ok && !create_pipe(to_worker) && !create_pipe(from_worker);
        worker->connections[index] =
            (Connection){to_worker[1], from_worker[0], to_worker[0], memory + index * BUFFER_BYTES};
        descriptors[1 + 2 * index] = to_worker[0];
        descriptors[2 + 2 * index] = from_worker[1];
    }
    if (ok) worker->process = spawn_process(node_name, descriptors);
    for (int index = 0; index < INHERITED_COUNT; index += 2) close(descriptors[index]);
    return worker->process;
}

/* Clears the process id once the child is reaped, here or by the host, since ids are reused. */
bool is_worker_alive(Worker *worker) {
    if (worker->process && waitpid(worker->process, NULL, WNOHANG)) worker->process = 0;
    return worker->process;
}

void kill_worker(Worker *worker) {
    pid_t process = worker->process;
    if (process && is_worker_alive(worker)) kill(process, SIGKILL);
}

void stop_worker(Worker *worker) {
    for (int index = 0; index < CONNECTION_COUNT; index++) {
        close(worker->connections[index].write_pipe);
        close(worker->connections[index].read_pipe);
        close(worker->connections[index].worker_read_pipe);
    }
    for (int elapsed_ms = 0; elapsed_ms < 2 * EXIT_TIMEOUT_MS && is_worker_alive(worker);
         elapsed_ms++) {
        if (elapsed_ms == EXIT_TIMEOUT_MS) kill_worker(worker);
        sleep_millisecond();
    }
    if (worker->mapping) munmap((void *)worker->mapping, MEMORY_BYTES);
}

/* A Message is smaller than PIPE_BUF, so the write is atomic, and a pipe holds at most one. */
bool send_message(Connection *connection, const Message *message) {
    return write(connection->write_pipe, message, sizeof *message) == sizeof *message;
}

int receive_message(Connection *connection, Message *message, int timeout_ms) {
    int ready_count = poll(&(struct pollfd){connection->read_pipe, POLLIN, 0}, 1, timeout_ms);
    if (ready_count <= 0) return ready_count < 0 && errno != EINTR ? -1 : 0;
    return read(connection->read_pipe, message, sizeof *message) == sizeof *message ? 1 : -1;
}

void sleep_millisecond(void) { usleep(1000); }

void *load_opengl_function(const char *name) {
    static void *library;
    if (!library) library = dlopen(OPENGL_LIBRARY, RTLD_LAZY);
    return library ? dlsym(library, name) : NULL;
}
#endif
