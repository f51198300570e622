/* The entry points. Hosts ask about a node often and early, so those answers need no worker. */
#include <stdlib.h>
#include <string.h>

#include "shim.h"

/* A step in describing a node: begin a clip or a parameter, or set a property of the last begun. */
typedef struct {
    enum { END, CLIP, PARAMETER, TEXT, INT, DOUBLE } kind;
    const char *name;
    int index;
    double number;
    const char *text;
} Step;

typedef struct {
    const char *name;
    const Step *effect, *filter, *general;
    const char **interests; /* for each input, "OfxImageClipPropRoI_" and its name */
    const char **buttons;
} Node;

#include "nodes.h" /* written by describe.py from plugin.json: `segment_node` and `remove_node` */

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

struct Suites ofx;
static atomic_int segment_edits; /* any of them may feed any Remove, and change it far from here */

static bool is(const char *text, const char *other) { return !strcmp(text, other); }

static int int_of(Handle set, const char *name) {
    int value = 0;
    ofx.property->get_int(set, name, 0, &value);
    return value;
}

static double double_of(Handle set, const char *name, int index) {
    double value = 0;
    ofx.property->get_double(set, name, index, &value);
    return value;
}

static bool host_is(const char *name) {
    return strstr(text_of(ofx.host->properties, "OfxPropName"), name);
}

static Handle properties_of(Handle effect) {
    Handle properties = NULL;
    ofx.effect->properties(effect, &properties);
    return properties;
}

static Instance *instance_of(Handle effect) {
    void *instance = NULL;
    ofx.property->get_pointer(properties_of(effect), "OfxPropInstanceData", 0, &instance);
    return instance;
}

static const void *suite(const char *name, int version) {
    return ofx.host->suite(ofx.host->properties, name, version);
}

static int load(void) {
    if (!ofx.host) return OFX_MISSING_FEATURE;
    ofx.property = suite("OfxPropertySuite", 1);
    ofx.effect = suite("OfxImageEffectSuite", 1);
    ofx.parameter = suite("OfxParameterSuite", 1);
    if (!ofx.property || !ofx.effect || !ofx.parameter) return OFX_MISSING_FEATURE;
    ofx.progress = suite("OfxProgressSuite", 1);
    ofx.interact = suite("OfxInteractSuite", 1);
    ofx.draw = suite("OfxDrawSuite", 1);
    ofx.message = suite("OfxMessageSuite", 1);
    /* Resolve has offered version 2 with one function null and the other garbage. */
    ofx.persistent = suite("OfxMessageSuite", 2);
    if (ofx.persistent && (!ofx.persistent->persist || !ofx.persistent->clear))
        ofx.persistent = NULL;
    return OFX_OK;
}

static int overlay(const char *action, const void *interact, Handle in, Handle out) {
    (void)out;
    if (is(action, "OfxActionDescribe") || is(action, "OfxActionDestroyInstance")) return OFX_OK;
    if (is(action, "OfxActionCreateInstance")) {
        Handle properties = NULL;
        if (ofx.interact && !ofx.interact->properties((Handle)interact, &properties)) {
            ofx.property->set_text(properties, "OfxInteractPropSlaveToParam", 0, "strokes");
            ofx.property->set_text(properties, "OfxInteractPropSlaveToParam", 1, "tool");
        }
        return OFX_OK;
    }
    bool pen = !strncmp(action, "OfxInteractActionPen", 20);
    Handle effect = NULL;
    if (pen || is(action, "OfxInteractActionDraw"))
        ofx.property->get_pointer(in, "OfxPropEffectInstance", 0, &effect);
    Instance *instance = effect ? instance_of(effect) : NULL;
    bool pressed = is(action, "OfxInteractActionPenDown");
    if (!instance || (pen && !pressed && !instance->pen_down)) return OFX_DEFAULT;
    int status = forward(instance, action, in, LANE_PANEL);
    if (pressed || is(action, "OfxInteractActionPenUp")) instance->pen_down = pressed && !status;
    if (pen && status == OFX_OK && ofx.interact) ofx.interact->redraw((Handle)interact);
    return status;
}

/* A host may refuse any property that it does not know, which is no reason to stop. */
static int follow(Handle effect, const Step *step) {
    Handle set = properties_of(effect), parameters = NULL;
    for (; step->kind != END; step++) {
        if (step->kind == CLIP && ofx.effect->define_clip(effect, step->name, &set)) set = NULL;
        if (step->kind == PARAMETER) {
            ofx.effect->parameters(effect, &parameters);
            if (ofx.parameter->define(parameters, step->text, step->name, &set)) set = NULL;
        }
        if (!set) continue;
        if (step->kind == TEXT) ofx.property->set_text(set, step->name, step->index, step->text);
        if (step->kind == INT) ofx.property->set_int(set, step->name, step->index, step->number);
        if (step->kind == DOUBLE)
            ofx.property->set_double(set, step->name, step->index, step->number);
    }
    return OFX_OK;
}

static int describe(const Node *node, Handle effect) {
    Handle set = properties_of(effect);
    if (node == &segment_node &&
        (!ofx.draw ||
         ofx.property->set_pointer(set, "OfxImageEffectPluginPropOverlayInteractV2", 0, overlay)))
        ofx.property->set_pointer(set, "OfxImageEffectPluginPropOverlayInteractV1", 0, overlay);
    return follow(effect, node->effect);
}

static int create(const Node *node, Handle effect) {
    Instance *instance = calloc(1, sizeof *instance);
    if (!instance) return OFX_FAILED;
    instance->node = node->name;
    instance->effect = effect;
    return ofx.property->set_pointer(properties_of(effect), "OfxPropInstanceData", 0, instance);
}

static int destroy(Instance *instance) {
    ofx.property->set_pointer(properties_of(instance->effect), "OfxPropInstanceData", 0, NULL);
    release_worker(instance->worker);
    free(instance);
    return OFX_OK;
}

/* Say what alpha means, or a writer would multiply the clean shot by the matte that is in it. */
static int preferences(const Node *node, Handle effect, Handle out) {
    const char *alpha = "OfxImageAlphaUnPremultiplied";
    if (node == &remove_node) {
        Handle view = find_parameter(effect, "view", NULL), matte = NULL;
        int choice = 0;
        if (view) ofx.parameter->get(view, &choice);
        bool wired = find_clip(effect, "Matte", &matte) && int_of(matte, "OfxImageClipPropConnected");
        alpha = choice ? "OfxImageAlphaPremultiplied" : wired ? NULL : "OfxImageOpaque";
    }
    if (alpha) ofx.property->set_text(out, "OfxImageEffectPropPreMultiplication", 0, alpha);
    ofx.property->set_text(out, "OfxImageClipPropComponents_Output", 0, "OfxImageComponentRGBA");
    ofx.property->set_int(out, "OfxImageEffectFrameVarying", 0, 1);
    return OFX_OK;
}

static bool region_of(Handle effect, const char *name, Handle in, double *region) {
    Handle clip = find_clip(effect, name, NULL);
    return clip && !ofx.effect->clip_region(clip, double_of(in, "OfxPropTime", 0), region);
}

/* Whatever part is wanted, a frame is known by the whole of its inputs. */
static int regions_of_interest(const Node *node, Handle effect, Handle in, Handle out) {
    double region[4];
    if (!region_of(effect, "Source", in, region)) return OFX_DEFAULT;
    for (const char **name = node->interests; *name; name++)
        if (find_clip(effect, strchr(*name, '_') + 1, NULL))
            ofx.property->set_doubles(out, *name, 4, region);
    return OFX_OK;
}

/* Natron renders every input before the node. A locked Remove must not set Segment solving. */
static int frames_needed(const Node *node, Handle effect, Handle in, Handle out) {
    char *folder = NULL, name[64] = "OfxImageClipPropFrameRange";
    if (host_is("Natron")) ofx.parameter->get(find_parameter(effect, "solve", NULL), &folder);
    if (!folder || !*folder) return OFX_DEFAULT;
    double time = double_of(in, "OfxPropTime", 0), none[] = {time + 1, time};
    char *ending = name + strlen(name);
    for (const char **input = node->interests + 1; *input; input++) {
        strcpy(ending, strchr(*input, '_'));
        ofx.property->set_doubles(out, name, 2, none);
    }
    return OFX_OK;
}

static int changed(const Node *node, Instance *instance, const char *action, Handle in) {
    const char *name = text_of(in, "OfxPropName"), *reason = text_of(in, "OfxPropChangeReason");
    if (is(reason, "OfxChangeTime")) return OFX_DEFAULT;
    clear_message(instance);
    instance->told = 0;
    if (is(text_of(in, "OfxPropType"), "OfxTypeClip")) {
        instance->edits++;
        return OFX_OK;
    }
    Handle settings = NULL;
    if (node == &segment_node && find_parameter(instance->effect, name, &settings))
        segment_edits += int_of(settings, "OfxParamPropEvaluateOnChange");
    for (int index = 0; node->buttons[index]; index++)
        if (is(name, node->buttons[index])) return forward(instance, action, in, LANE_PANEL);
    /* Strokes are packed at once when they come as JSON. Packed ones, on loading, start nothing. */
    char *text = NULL;
    if (is(name, "strokes")) ofx.parameter->get(find_parameter(instance->effect, name, NULL), &text);
    return text && strpbrk(text, "[{") ? forward(instance, action, in, LANE_PANEL) : OFX_OK;
}

/* Some hosts begin a sequence for every frame, so only a new span of frames is a new run. */
static int begin_sequence(Instance *instance, Handle in) {
    double first = double_of(in, "OfxImageEffectPropFrameRange", 0);
    double last = double_of(in, "OfxImageEffectPropFrameRange", 1);
    if (last > first && !int_of(in, "OfxImageEffectPropInteractiveRenderStatus") &&
        (first != instance->sequence[0] || last != instance->sequence[1])) {
        instance->sequence[0] = first;
        instance->sequence[1] = last;
        instance->edits++;
    }
    return OFX_OK;
}

static int act(const Node *node, const char *action, Handle effect, Handle in, Handle out) {
    if (is(action, "OfxActionLoad")) return load();
    if (is(action, "OfxActionUnload")) return OFX_OK;
    if (is(action, "OfxActionDescribe")) return describe(node, effect);
    if (is(action, "OfxImageEffectActionDescribeInContext")) {
        bool one = is(text_of(in, "OfxImageEffectPropContext"), "OfxImageEffectContextFilter");
        return follow(effect, one ? node->filter : node->general);
    }
    if (is(action, "OfxActionCreateInstance")) return create(node, effect);
    Instance *instance = effect ? instance_of(effect) : NULL;
    if (!instance) return OFX_DEFAULT;
    if (is(action, "OfxActionDestroyInstance")) return destroy(instance);
    if (is(action, "OfxImageEffectActionRender")) {
        int count = segment_edits;
        if (node == &remove_node && atomic_exchange(&instance->segment_edits, count) != count)
            instance->edits++;
        return forward(instance, action, in, LANE_RENDER);
    }
    if (is(action, "OfxActionInstanceChanged")) return changed(node, instance, action, in);
    if (is(action, "OfxImageEffectActionBeginSequenceRender")) return begin_sequence(instance, in);
    if (is(action, "OfxImageEffectActionGetClipPreferences")) return preferences(node, effect, out);
    if (is(action, "OfxImageEffectActionGetRegionsOfInterest"))
        return regions_of_interest(node, effect, in, out);
    if (is(action, "OfxImageEffectActionGetFramesNeeded"))
        return frames_needed(node, effect, in, out);
    double region[4];
    if (is(action, "OfxImageEffectActionGetRegionOfDefinition") &&
        region_of(effect, "Source", in, region))
        return ofx.property->set_doubles(out, "OfxImageEffectPropRegionOfDefinition", 4, region);
    /* Nuke asks this before a render, and would not render while the last error still showed.
     * Natron asks it at other times too. */
    if (is(action, "OfxImageEffectActionIsIdentity") && !host_is("Natron")) clear_message(instance);
    return OFX_DEFAULT;
}

static int segment_entry(const char *action, const void *effect, Handle in, Handle out) {
    return act(&segment_node, action, (Handle)effect, in, out);
}

static int remove_entry(const char *action, const void *effect, Handle in, Handle out) {
    return act(&remove_node, action, (Handle)effect, in, out);
}

static void set_host(Host *host) { ofx.host = host; }

EXPORT int OfxGetNumberOfPlugins(void) { return 2; }

EXPORT Plugin *OfxGetPlugin(int index) {
    static Plugin plugins[] = {
        {"OfxImageEffectPluginAPI", 1, SEGMENT_ID, VERSION, 0, set_host, segment_entry},
        {"OfxImageEffectPluginAPI", 1, REMOVE_ID, VERSION, 0, set_host, remove_entry},
    };
    return index == 0 || index == 1 ? &plugins[index] : NULL;
}
