/* Forward an action to the worker, and serve its requests to the host's suites until it returns. */
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define POLL_INTERVAL_MS 50
#define ABORT_TIMEOUT_MS 600 /* after an abort, a worker that is silent for this long is killed */
#define WORKER_FAILED (-1)

static _Thread_local Call *current_call;
_Thread_local bool is_interface_action;

unsigned hash_bytes(const void *bytes, size_t count) {
    unsigned hash = 1;
    for (size_t index = 0; index < count; index++) hash = 31 * hash + ((const char *)bytes)[index];
    return hash;
}

const char *get_string_property(Handle properties, const char *name) {
    char *value = NULL;
    return ofx.property->propGetString(properties, name, 0, &value) || !value ? "" : value;
}

int get_int_property(Handle properties, const char *name) {
    int value = 0;
    ofx.property->propGetInt(properties, name, 0, &value);
    return value;
}

double get_double_property(Handle properties, const char *name, int index) {
    double value = 0;
    ofx.property->propGetDouble(properties, name, index, &value);
    return value;
}

Handle find_clip(Handle effect, const char *name, Handle *properties) {
    Handle clip = NULL, unused;
    if (!properties) properties = &unused;
    return ofx.effect->clipGetHandle(effect, name, &clip, properties) ? NULL : clip;
}

Handle find_parameter(Handle effect, const char *name, Handle *properties) {
    Handle set = NULL, parameter = NULL, unused;
    if (!properties) properties = &unused;
    ofx.effect->getParamSet(effect, &set);
    return ofx.parameter->paramGetHandle(set, name, &parameter, properties) ? NULL : parameter;
}

/* `value` points to an int, a double or a char pointer, according to the parameter's type. While
 * Natron renders, only paramGetValue has the latest edit. */
int read_parameter(Handle effect, const char *name, double time, void *value) {
    Handle parameter = find_parameter(effect, name, NULL);
    if (parameter && is_interface_action) return ofx.parameter->paramGetValue(parameter, value);
    return parameter ? ofx.parameter->paramGetValueAtTime(parameter, time, value) : OFX_FAILED;
}

/* No parameter is animated, so the time is irrelevant. Returns "" on failure. */
const char *get_string_parameter(Handle effect, const char *name) {
    char *value = NULL;
    return read_parameter(effect, name, 0, &value) || !value ? "" : value;
}

bool is_natron(void) {
    return strstr(get_string_property(ofx.host->host, "OfxPropName"), "Natron");
}

void clear_persistent_message(Instance *instance) {
    if (atomic_exchange(&instance->node->has_persistent_message, false))
        ofx.persistent_message->clearPersistentMessage(instance->effect);
}

/* Copy `text` to `format` with each % doubled, and return the end of the copy. Natron corrupts the
 * arguments of a format, so the text itself is passed as the format. */
static char *escape_format(char *format, const char *end, const char *text) {
    for (; *text && format + 2 < end; *format++ = *text++)
        if (*text == '%') *format++ = '%';
    *format = 0;
    return format;
}

/* During a render the message is persistent. A host without those shows a dialog for the first
 * occurrence, and logs the repeats. */
static void show_message(Call *call, int level, const char *text, const char *suffix) {
    static const char *const types[] = {[LEVEL_INFO] = "OfxMessageMessage",
                                        [LEVEL_WARNING] = "OfxMessageWarning",
                                        [LEVEL_ERROR] = "OfxMessageError"};
    Instance *instance = call->instance;
    const char *type = types[level];
    char format[2048], *end = format + sizeof format;
    escape_format(escape_format(format, end, text), end, suffix);
    if (call->is_render) {
        call->has_progress_message = false;
        if (ofx.persistent_message &&
            !ofx.persistent_message->setPersistentMessage(instance->effect, type, "", format)) {
            instance->node->has_persistent_message = true;
            return;
        }
        unsigned hash = hash_bytes(text, strlen(text));
        if (atomic_exchange(&instance->node->dialog_hashes[level], hash) == hash)
            type = "OfxMessageLog";
    }
    if (ofx.message) ofx.message->message(instance->effect, type, "", format);
}

/* Return the call that fetches the image that `call` renders, or NULL. */
static Call *get_downstream_call(Call *call) {
    return call->downstream_check_id ? call->parent : NULL;
}

/* Update the progress bars, and return whether the call is aborted. A render that serves a node
 * downstream is aborted with that node, and its solve takes the first half of that node's bar.
 * A host may let an outdated viewer render finish, so the shim itself ends a solve at an edit. */
static bool poll_abort(Call *call) {
    for (Call *link = call; link; link = get_downstream_call(link)) {
        Handle effect = link->instance->effect;
        if (link != call && call->is_solving) {
            link->is_solving = true;
            if (link->upstream_progress < call->progress) link->upstream_progress = call->progress;
        }
        if (link->is_render && ofx.effect->abort(effect)) link->is_aborted = true;
        if (!link->is_aborted && link->is_viewer && link->is_solving) {
            Node *node = link->instance->node;
            if (has_queued_edit(node)) link->interruption = INTERRUPTION_OUTDATED;
            link->is_aborted = link->interruption || is_edited_since(node, link->start_event);
        }
        if (!link->is_aborted) {
            double start = link->upstream_progress / 2;
            double fraction = start + (1 - start) * link->progress;
            bool can_escape = link->is_solving && (link->is_viewer || !link->is_render);
            if (link->has_progress_bar)
                link->is_aborted = ofx.progress->progressUpdate(effect, fraction) == OFX_NO;
            link->is_aborted |= can_escape && is_escaped_since(link->start_event);
            if (link->is_aborted) link->interruption = INTERRUPTION_STOPPED;
        }
        call->is_aborted |= link->is_aborted;
    }
    return call->is_aborted;
}

/* An empty `label` closes the bar. */
static void set_progress_bar(Call *call, const char *label) {
    Handle effect = call->instance->effect;
    if (call->has_progress_bar) ofx.progress->progressEnd(effect);
    call->has_progress_bar = *label && ofx.progress && !ofx.progress->progressStart(effect, label);
}

/* Show the progress of a solve on the render that the host asked for. Natron draws a persistent
 * message in its viewer, and hides a bar that has under 4 s to go. */
static void show_progress(Call *call, const char *text) {
    while (get_downstream_call(call)) call = call->parent;
    if (!call->is_render || call->has_progress_bar || call->is_aborted) return;
    if (is_natron() && ofx.persistent_message) {
        show_message(call, LEVEL_WARNING, text, call->is_viewer ? ". Esc stops it." : "");
        call->has_progress_message = true;
    } else if (call->is_viewer) {
        set_progress_bar(call, "Solving");
    }
}

static int append_payload(Message *reply, char *memory, const char *text) {
    size_t length = text ? strlen(text) : 0;
    if (reply->payload_bytes + length >= BUFFER_BYTES) return STATUS_TOO_LONG;
    memcpy(memory + reply->payload_bytes, text ? text : "", length);
    reply->payload_bytes += length;
    return OFX_OK;
}

/* numbers: the value type and the value count. memory: the owner and the property's name. */
static int get_property(Call *call, const double *numbers, Message *reply, char *memory) {
    const char *owner = memory, *name = owner + strlen(owner) + 1;
    Handle set = NULL;
    if (!strcmp(owner, "host")) set = ofx.host->host;
    else if (!strcmp(owner, "action")) set = call->arguments;
    else if (!strcmp(owner, "effect")) ofx.effect->getPropertySet(call->instance->effect, &set);
    else if (!find_clip(call->instance->effect, owner, &set)) return OFX_FAILED;
    if (!set) return OFX_FAILED;
    if (numbers[0] == TYPE_STRING)
        return append_payload(reply, memory, get_string_property(set, name));
    int status = OFX_OK;
    for (int index = 0, integer = 0; !status && index < numbers[1] && index < 8; index++) {
        if (numbers[0] == TYPE_DOUBLE) {
            status = ofx.property->propGetDouble(set, name, index, &reply->numbers[index]);
        } else {
            status = ofx.property->propGetInt(set, name, index, &integer);
            reply->numbers[index] = integer;
        }
    }
    return status;
}

/* memory: the parameter's name. */
static int get_parameter(Call *call, int type, Message *reply, char *memory) {
    Handle effect = call->instance->effect;
    double time = get_double_property(call->arguments, "OfxPropTime", 0);
    if (type == TYPE_DOUBLE) return read_parameter(effect, memory, time, &reply->numbers[0]);
    int integer = 0;
    char *text = NULL;
    int status = read_parameter(effect, memory, time, type == TYPE_INT ? (void *)&integer : &text);
    reply->numbers[0] = integer;
    return status ? status : append_payload(reply, memory, text);
}

/* numbers: the value type, and the value of a double. A string follows the terminator of `name`. */
static int set_parameter(Handle effect, const double *numbers, const char *name) {
    Handle parameter = find_parameter(effect, name, NULL);
    if (!parameter) return OFX_FAILED;
    if (numbers[0] == TYPE_DOUBLE) return ofx.parameter->paramSetValue(parameter, numbers[1]);
    return ofx.parameter->paramSetValue(parameter, name + strlen(name) + 1);
}

/* The parameters that are set within a block are one undo step. An empty `label` closes it. */
static void set_undo_block(Call *call, const char *label) {
    Handle set = NULL;
    if (!*label && !call->has_undo_block) return;
    ofx.effect->getParamSet(call->instance->effect, &set);
    if (call->has_undo_block) ofx.parameter->paramEditEnd(set);
    call->has_undo_block =
        *label && ofx.parameter->paramEditBegin && !ofx.parameter->paramEditBegin(set, label);
}

static void release_image(Call *call) {
    if (call->image) ofx.effect->clipReleaseImage(call->image);
    call->image = NULL;
}

/* numbers: the time, the check id, whether a region follows, and the region. memory: the clip's
 * name. The reply has the image's bounds, with its depth and components as the payload. */
static int fetch_image(Call *call, const double *numbers, Message *reply, char *memory) {
    release_image(call);
    Handle clip = find_clip(call->instance->effect, memory, NULL), image = NULL;
    if (!clip) return OFX_FAILED;
    call->fetch_check_id = numbers[1];
    call->upstream_status = OFX_OK;
    const double *region = numbers[2] ? numbers + 3 : NULL;
    int status = ofx.effect->clipGetImage(clip, numbers[0], region, &image);
    call->fetch_check_id = 0;
    void *data = NULL;
    if (!status && image) {
        call->image = image;
        ofx.property->propGetPointer(image, "OfxImagePropData", 0, &data);
        for (int side = 0, bound = 0; side < 4; side++) {
            ofx.property->propGetInt(image, "OfxImagePropBounds", side, &bound);
            reply->numbers[side] = bound;
        }
        append_payload(reply, memory, get_string_property(image, "OfxImageEffectPropPixelDepth"));
        append_payload(reply, memory, get_string_property(image, "OfxImageEffectPropComponents"));
    }
    if (poll_abort(call)) return STATUS_ABORTED; /* the image may be incomplete */
    return call->upstream_status ? call->upstream_status : data ? OFX_OK : OFX_FAILED;
}

/* numbers: left, bottom, right, top, and bytes per pixel. In `memory` the top row is first. */
static int copy_rows(Handle image, const double *numbers, char *memory, bool to_host) {
    int bounds[4], stride = 0;
    char *data = NULL;
    if (!image || ofx.property->propGetPointer(image, "OfxImagePropData", 0, (void **)&data) ||
        ofx.property->propGetInt(image, "OfxImagePropRowBytes", 0, &stride) || !data)
        return OFX_FAILED;
    for (int side = 0; side < 4; side++)
        if (ofx.property->propGetInt(image, "OfxImagePropBounds", side, &bounds[side]))
            return OFX_FAILED;
    ptrdiff_t left = numbers[0], bottom = numbers[1], right = numbers[2], top = numbers[3];
    ptrdiff_t pixel_bytes = numbers[4], row_bytes = (right - left) * pixel_bytes;
    if (left < bounds[0] || bottom < bounds[1] || right > bounds[2] || top > bounds[3] ||
        row_bytes <= 0 || pixel_bytes <= 0 || (right - bounds[0]) * pixel_bytes > abs(stride) ||
        row_bytes * (top - bottom) > BUFFER_BYTES)
        return OFX_FAILED;
    for (ptrdiff_t y = top - 1; y >= bottom; y--, memory += row_bytes) {
        char *host_row = data + (y - bounds[1]) * stride + (left - bounds[0]) * pixel_bytes;
        memcpy(to_host ? host_row : memory, to_host ? memory : host_row, row_bytes);
    }
    return OFX_OK;
}

/* numbers: red, green, blue, the width, and whether the points are pairs and not one strip. Natron,
 * and Nuke before 16, have only OpenGL. */
static int draw_lines(Call *call, const double *numbers, const double *xy, int point_count) {
    float colour[] = {numbers[0], numbers[1], numbers[2], 1};
    Handle context = NULL;
    if (ofx.draw)
        ofx.property->propGetPointer(call->arguments, "OfxInteractPropDrawContext", 0, &context);
    if (context) {
        ofx.draw->setColour(context, colour);
        ofx.draw->setLineWidth(context, numbers[3]);
        return ofx.draw->draw(context, numbers[4] ? OFX_LINES : OFX_LINE_STRIP, xy, point_count);
    }
    enum { GL_CURRENT_BIT = 1, GL_LINE_BIT = 4, GL_LINES = 1, GL_LINE_STRIP = 3 };
    void (*add_vertex)(const double *) = load_opengl_function("glVertex2dv");
    if (!add_vertex) return OFX_FAILED;
    ((void (*)(unsigned))load_opengl_function("glPushAttrib"))(GL_CURRENT_BIT | GL_LINE_BIT);
    ((void (*)(const float *))load_opengl_function("glColor4fv"))(colour);
    ((void (*)(float))load_opengl_function("glLineWidth"))(numbers[3]);
    ((void (*)(unsigned))load_opengl_function("glBegin"))(numbers[4] ? GL_LINES : GL_LINE_STRIP);
    for (int index = 0; index < point_count; index++) add_vertex(xy + 2 * index);
    ((void (*)(void))load_opengl_function("glEnd"))();
    ((void (*)(void))load_opengl_function("glPopAttrib"))();
    return OFX_OK;
}

static int serve_request(Call *call, const Message *request, Message *reply, char *memory) {
    Handle effect = call->instance->effect, clip;
    const double *numbers = request->numbers;
    switch (request->code) {
    case OP_GET_PROPERTY: return get_property(call, numbers, reply, memory);
    case OP_GET_PARAMETER: return get_parameter(call, numbers[0], reply, memory);
    case OP_SET_PARAMETER: return set_parameter(effect, numbers, memory);
    case OP_GET_REGION:
        clip = find_clip(effect, memory, NULL);
        if (!clip) return OFX_FAILED;
        return ofx.effect->clipGetRegionOfDefinition(clip, numbers[0], reply->numbers);
    case OP_FETCH_IMAGE: return fetch_image(call, numbers, reply, memory);
    case OP_READ_ROWS: return copy_rows(call->image, numbers, memory, false);
    case OP_WRITE_ROWS: return copy_rows(call->image, numbers, memory, true);
    case OP_DRAW_LINES:
        return draw_lines(call, numbers, (double *)memory,
                          request->payload_bytes / (2 * sizeof(double)));
    case OP_SET_PROGRESS_BAR: set_progress_bar(call, memory); return OFX_OK;
    case OP_POLL_ABORT: /* numbers: the fraction, and whether it solves. memory: text to show */
        if (call->progress < numbers[0]) call->progress = numbers[0];
        if (numbers[1]) call->is_solving = true;
        if (*memory) show_progress(call, memory);
        reply->numbers[0] = call->has_outdated_input;
        return poll_abort(call) ? STATUS_ABORTED : OFX_OK;
    case OP_SHOW_MESSAGE:
        if (numbers[0] < 0 || numbers[0] > LEVEL_ERROR) return OFX_FAILED;
        show_message(call, numbers[0], memory, "");
        return OFX_OK;
    case OP_SET_UNDO_BLOCK: set_undo_block(call, memory); return OFX_OK;
    case OP_SET_READOUT:
        if (numbers[0] < 0 || numbers[0] >= READOUT_COUNT) return OFX_FAILED;
        set_readout(call->instance->node, numbers[0], memory);
        for (Call *link = call; link; link = get_downstream_call(link))
            link->has_outdated_input |= numbers[0] == READOUT_PREVIEW_REVISION;
        return OFX_OK;
    case OP_GO_TO_TIME:
        return ofx.timeline ? ofx.timeline->gotoTime(effect, numbers[0]) : OFX_MISSING_FEATURE;
    }
    return OFX_FAILED;
}

/* Return the worker's status for the action, or WORKER_FAILED after killing the worker. */
static int run_action(Call *call, Worker *worker, Connection *connection, const char *action) {
    int edit_count = call->instance->node->edit_count;
    Message request,
        reply = {.numbers = {call->downstream_check_id, edit_count, call->interruption}};
    call->is_aborted = call->is_solving = false;
    call->interruption = 0;
    append_payload(&reply, connection->memory, action);
    while (send_message(connection, &reply)) {
        int received, ms_since_abort = 0;
        while (!(received = receive_message(connection, &request, POLL_INTERVAL_MS)) &&
               ms_since_abort < ABORT_TIMEOUT_MS)
            if (poll_abort(call)) ms_since_abort += POLL_INTERVAL_MS;
        if (received <= 0 || request.payload_bytes < 0 || request.payload_bytes > BUFFER_BYTES - 2)
            break;
        if (request.code == OP_END_ACTION) return request.numbers[0];
        /* A payload holds up to two strings. */
        if (request.code != OP_WRITE_ROWS) memset(connection->memory + request.payload_bytes, 0, 2);
        reply = (Message){0};
        reply.code = serve_request(call, &request, &reply, connection->memory);
    }
    worker->is_disconnected = true;
    kill_worker(worker);
    return WORKER_FAILED;
}

void release_worker(Worker *worker) {
    if (!worker || --worker->reference_count) return;
    stop_worker(worker);
    free(worker);
}

/* Return a reference to a running worker, or NULL. The other connection may still hold the
 * previous worker. */
static Worker *acquire_worker(Node *node) {
    acquire_lock(&node->worker_lock);
    Worker *worker = node->worker;
    if (!worker || worker->is_disconnected || !is_worker_alive(worker)) {
        release_worker(worker);
        node->worker = worker = calloc(1, sizeof *worker);
        if (worker) worker->reference_count = 1;
        if (worker && !start_worker(worker, node->description->name)) worker = NULL;
    }
    if (worker) worker->reference_count++;
    node->worker_lock = false;
    return worker;
}

/* Return false where waiting would deadlock or block the user interface. */
static bool lock_connection(Call *call, int connection_id) {
    /* A progress bar runs the host's event loop, which can start a re-entrant render. */
    for (Call *link = call; link->parent; link = link->parent)
        if (call->is_render && !link->downstream_check_id && link->parent->has_progress_bar)
            return false;
    for (Call *link = call->parent; link; link = link->parent)
        if (call->is_render && link->is_render && link->instance->node == call->instance->node)
            return false;
    while (atomic_exchange(&call->instance->node->connection_locks[connection_id], true)) {
        if (!call->is_render || poll_abort(call)) return false;
        sleep_millisecond();
    }
    return true;
}

int forward_action(Instance *instance, const char *action, Handle arguments, int connection_id) {
    bool is_render = connection_id == CONNECTION_RENDER;
    Call call = {instance, arguments, .is_render = is_render, .parent = current_call};
    call.downstream_check_id = call.parent && is_render ? call.parent->fetch_check_id : 0;
    call.is_viewer = is_render && !call.downstream_check_id &&
                     get_int_property(arguments, "OfxImageEffectPropInteractiveRenderStatus");
    call.start_event = get_event_count();
    if (call.downstream_check_id)
        call.parent->instance->node->dependency_slots |= instance->node->dependency_slots;
    if (!lock_connection(&call, connection_id)) return is_render ? OFX_FAILED : OFX_DEFAULT;
    current_call = &call;
    if (is_render) clear_persistent_message(instance);
    Worker *worker = NULL;
    int status;
    bool is_repeat = false;
    do { /* an interrupted viewer render runs once more, to show the plate */
        release_worker(worker);
        worker = acquire_worker(instance->node);
        status = worker ? run_action(&call, worker, &worker->connections[connection_id], action)
                        : WORKER_FAILED;
        release_image(&call);
        set_progress_bar(&call, "");
        set_undo_block(&call, "");
        if (call.has_progress_message) clear_persistent_message(instance);
    } while (worker && status && call.is_viewer && call.interruption && (is_repeat ^= true));
    /* Redraws and pen motion are too frequent for a dialog each. */
    bool is_frequent = strstr(action, "OfxInteract") && !strstr(action, "PenDown");
    if (status == WORKER_FAILED && !call.is_aborted && !is_frequent)
        show_message(&call, LEVEL_ERROR,
                     worker ? "Cleanplate's worker died: render again to restart it, and if it "
                              "dies again run `cleanplate doctor` with the Python at "
                            : "Cleanplate cannot start its worker: run `cleanplate install-ofx` "
                              "again, or set CLEANPLATE_PYTHON. The Python path was ",
                     get_python_path());
    release_worker(worker);
    if (!status && is_render) instance->node->dialog_hashes[LEVEL_ERROR] = 0;
    if (status && call.downstream_check_id)
        call.parent->upstream_status = status == STATUS_STOPPED ? status : STATUS_UPSTREAM_FAILED;
    current_call = call.parent;
    instance->node->connection_locks[connection_id] = false;
    return status < 0 ? OFX_FAILED : status;
}
