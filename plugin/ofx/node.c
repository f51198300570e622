/* A node's state between actions: its clones, the edits that end its solve, and its panel. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define SLOT_COUNT 64
#define STALE_STATUS "Stale: view a frame, or press Analyse"

static Node *first_node;
static atomic_bool node_list_lock;
static atomic_int event_count, escape_event, edit_events[SLOT_COUNT];

/* Return the node of `effect`, or NULL. Equal parameter handles hold the same values, so two
 * instances that have them are one node. */
Node *acquire_node(const NodeDescription *description, Handle effect) {
    static unsigned node_count;
    Handle identity = find_parameter(effect, "revision", NULL);
    acquire_lock(&node_list_lock);
    Node *node = identity ? first_node : NULL;
    while (node && node->identity != identity) node = node->next;
    if (!node && (node = calloc(1, sizeof *node))) {
        node->description = description;
        node->identity = identity;
        node->slot = node_count++ % SLOT_COUNT;
        node->dependency_slots = (uint64_t)1 << node->slot;
        node->is_panel_outdated = true;
        node->next = first_node;
        first_node = node;
    }
    if (node) node->instance_count++;
    node_list_lock = false;
    return node;
}

void release_node(Node *node) {
    acquire_lock(&node_list_lock);
    bool is_unused = !--node->instance_count;
    Node **link = &first_node;
    while (*link != node) link = &(*link)->next;
    if (is_unused) *link = node->next;
    node_list_lock = false;
    if (!is_unused) return;
    release_worker(node->worker);
    free(node);
}

int get_event_count(void) { return event_count; }

/* Record an edit that changes the output of `edited`, and so the input of the nodes it feeds. */
void record_edit(Node *edited) {
    edit_events[edited->slot] = ++event_count;
    acquire_lock(&node_list_lock);
    for (Node *node = first_node; node; node = node->next)
        if (node != edited && (node->dependency_slots >> edited->slot & 1)) mark_status_stale(node);
    node_list_lock = false;
}

/* Return a hash of a parameter's value, in the panel or as renders see it. */
static unsigned hash_parameter(Handle parameter, bool is_string, bool in_panel) {
    union { char *text; double number; } value;
    memset(&value, 0, sizeof value);
    if (in_panel) ofx.parameter->paramGetValue(parameter, &value);
    else ofx.parameter->paramGetValueAtTime(parameter, 0, &value);
    if (!is_string) return hash_bytes(&value, sizeof value);
    return hash_bytes(value.text, value.text ? strlen(value.text) : 0);
}

/* Natron keeps an edit from renders until they end, and lets its oldest viewer render finish. */
void record_queued_edit(Instance *instance, const char *name) {
    Handle properties = NULL, parameter = find_parameter(instance->effect, name, &properties);
    if (!parameter || !is_natron()) return;
    bool is_string = strstr(get_string_property(properties, "OfxParamPropType"), "String");
    unsigned hash = hash_parameter(parameter, is_string, true);
    instance->node->queued_parameter = NULL;
    instance->node->is_queued_string = is_string;
    instance->node->queued_value_hash = hash;
    if (hash != hash_parameter(parameter, is_string, false))
        instance->node->queued_parameter = parameter;
}

/* Return whether renders still lack an edit of `node`, or of a node that feeds it. */
bool has_queued_edit(Node *node) {
    bool is_queued = false;
    acquire_lock(&node_list_lock);
    for (Node *other = first_node; other; other = other->next) {
        Handle parameter = other->queued_parameter;
        if (!parameter || !(node->dependency_slots >> other->slot & 1)) continue;
        if (hash_parameter(parameter, other->is_queued_string, false) == other->queued_value_hash)
            other->queued_parameter = NULL;
        else is_queued = true;
    }
    node_list_lock = false;
    return is_queued;
}

void record_escape(void) { escape_event = ++event_count; }

bool is_edited_since(Node *node, int event) {
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if ((node->dependency_slots >> slot & 1) && edit_events[slot] > event) return true;
    return false;
}

bool is_escaped_since(int event) { return escape_event > event; }

bool is_locked(Handle effect) {
    const char *directory = get_string_parameter(effect, "solve");
    return *directory && is_file(directory, SOLVE_MANIFEST_NAME);
}

/* Store the text of a read-only parameter. It may come from a render, which cannot set one. */
void set_readout(Node *node, int index, const char *text) {
    char *readout = node->readouts[index];
    acquire_lock(&node->readout_lock);
    if (strncmp(readout, text, sizeof *node->readouts - 1)) node->is_panel_outdated = true;
    snprintf(readout, sizeof *node->readouts, "%s", text);
    node->readout_lock = false;
}

void mark_status_stale(Node *node) {
    acquire_lock(&node->readout_lock);
    bool is_solved = !strncmp(node->readouts[READOUT_STATUS], "Solved", strlen("Solved"));
    node->readout_lock = false;
    if (is_solved) set_readout(node, READOUT_STATUS, STALE_STATUS);
}

static void show_lock(Instance *instance, bool has_lock) {
    for (const ControlDescription *control = instance->node->description->controls; control->name;
         control++) {
        Handle properties = NULL;
        if (!control->is_disabled_by_lock ||
            !find_parameter(instance->effect, control->name, &properties))
            continue;
        char label[64];
        snprintf(label, sizeof label, "%s%s", control->label, has_lock ? " (locked)" : "");
        ofx.property->propSetInt(properties, "OfxParamPropEnabled", 0, !has_lock);
        ofx.property->propSetString(properties, "OfxPropLabel", 0, label);
    }
    instance->node->is_shown_locked = has_lock;
}

/* Show the lock and the readouts. Call it only in an action that may set a parameter. */
void refresh_panel(Instance *instance) {
    static const char *const names[] = {[READOUT_STATUS] = "status",
                                        [READOUT_OBJECTS] = "object_list",
                                        [READOUT_PREVIEW_REVISION] = "preview_revision"};
    Node *node = instance->node;
    if (!atomic_exchange(&node->is_panel_outdated, false)) return;
    bool has_lock = is_locked(instance->effect);
    if (has_lock != node->is_shown_locked) show_lock(instance, has_lock);
    for (int index = 0; index < READOUT_COUNT; index++) {
        char text[sizeof *node->readouts];
        acquire_lock(&node->readout_lock);
        strcpy(text, node->readouts[index]);
        node->readout_lock = false;
        bool says_locked = !strncmp(text, "Locked", strlen("Locked"));
        if (index == READOUT_STATUS && (!*text || says_locked != has_lock))
            strcpy(text, has_lock ? "Locked" : "Not solved");
        Handle parameter = find_parameter(instance->effect, names[index], NULL);
        if (parameter && strcmp(text, get_string_parameter(instance->effect, names[index])))
            ofx.parameter->paramSetValue(parameter, text);
    }
}

/* Refresh the nodes that feed `node`, whose own panels may be closed. OpenFX does not promise that
 * one instance can set another's parameter, so this is for Natron's main thread alone. */
void refresh_upstream_panels(Node *node) {
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (slot == node->slot || !(node->dependency_slots >> slot & 1)) continue;
        acquire_lock(&node_list_lock);
        Node *other = first_node;
        while (other && other->slot != slot) other = other->next;
        Instance *instance = other ? other->original : NULL;
        node_list_lock = false;
        if (instance) refresh_panel(instance);
    }
}
