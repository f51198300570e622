/* The shim lends the host's suites to a Python worker. line.py is the other end. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "generated.h" /* written by describe.py: the protocol's numbers and the worker's Python */

/* All that crosses a pipe. Text and pixels lie in the lane's shared memory. */
typedef struct {
    int32_t code; /* an Op from the worker, a status from the shim */
    int32_t size; /* bytes of text */
    double n[8];
} Message;

/* One conversation at a time. Renders have a lane to themselves, so the viewer never waits. */
typedef struct {
    intptr_t to, from;
    intptr_t far_end; /* of `to`: held open so that a dead worker cannot raise SIGPIPE */
    char *memory;
} Lane;

typedef struct {
    _Atomic intptr_t process;
    intptr_t mapping;
    Lane lanes[LANES];
    atomic_int users;
    atomic_bool lost;
} Worker;

typedef struct {
    const char *node;
    Handle effect;
    Worker *worker; /* behind `guard` */
    atomic_bool guard, busy[LANES];
    atomic_bool warned; /* a persistent message is showing */
    atomic_uint told;   /* a hash of the render error that was last shown in a dialog */
    atomic_int edits;   /* counts the host's hints that an input may have changed */
    atomic_int segment_edits; /* the count of those that `edits` has taken in */
    bool pen_down;
    double sequence[2]; /* the frames that the host last said it would render */
} Instance;

/* An action that the worker is handling. `outer` is the one that it began inside, if any. */
typedef struct Call {
    Instance *instance;
    Handle arguments, image;
    bool rendering, bar, stopped, upstream_failed;
    double fraction;
    double check;      /* while it fetches an image: the staleness check that the fetch serves */
    double pulled_for; /* `outer->check`, if this is the render of that image */
    struct Call *outer;
} Call;

extern struct Suites {
    Host *host;
    const PropertySuite *property;
    const EffectSuite *effect;
    const ParameterSuite *parameter;
    const MessageSuite *message, *persistent;
    const ProgressSuite *progress;
    const InteractSuite *interact;
    const DrawSuite *draw;
} ofx;

/* serve.c */
int forward(Instance *, const char *action, Handle arguments, int lane);
void release_worker(Worker *);
void clear_message(Instance *);
const char *text_of(Handle set, const char *name);
Handle find_clip(Handle effect, const char *name, Handle *properties);
Handle find_parameter(Handle effect, const char *name, Handle *properties);

/* system.c */
const char *python_path(void);
bool start_worker(Worker *, const char *node);
bool worker_alive(Worker *);
void kill_worker(Worker *);
void stop_worker(Worker *);
bool send_message(Lane *, const Message *);
int receive_message(Lane *, Message *, int milliseconds); /* 1, 0 for none yet, -1 for never */
void pause_briefly(void);
void *opengl_function(const char *name);
