/* The subset of the OpenFX 1.5 ABI that the shim uses. Members have the specification's names.
 * A suite is a table of function pointers: `Unused` reserves the offset of one that is not called,
 * and those after the last one that is called are omitted. */
#pragma once

enum { OFX_OK = 0, OFX_FAILED = 1, OFX_MISSING_FEATURE = 4, OFX_NO = 13, OFX_DEFAULT = 14 };
enum { OFX_LINES = 0, OFX_LINE_STRIP = 1 };
enum { OFX_KEY_ESCAPE = 0xFF1B };

typedef void *Handle;
typedef void (*Unused)(void);
typedef int EntryPoint(const char *action, const void *handle, Handle in_args, Handle out_args);

typedef struct {
    Handle host;
    const void *(*fetchSuite)(Handle host, const char *name, int version);
} Host;

typedef struct {
    const char *pluginApi;
    int apiVersion;
    const char *pluginIdentifier;
    unsigned pluginVersionMajor, pluginVersionMinor;
    void (*setHost)(Host *);
    EntryPoint *mainEntry;
} Plugin;

typedef struct {
    int (*propSetPointer)(Handle, const char *name, int index, void *);
    int (*propSetString)(Handle, const char *name, int index, const char *);
    int (*propSetDouble)(Handle, const char *name, int index, double);
    int (*propSetInt)(Handle, const char *name, int index, int);
    Unused propSetPointerN, propSetStringN;
    int (*propSetDoubleN)(Handle, const char *name, int count, const double *);
    Unused propSetIntN;
    int (*propGetPointer)(Handle, const char *name, int index, void **);
    int (*propGetString)(Handle, const char *name, int index, char **);
    int (*propGetDouble)(Handle, const char *name, int index, double *);
    int (*propGetInt)(Handle, const char *name, int index, int *);
} PropertySuite;

/* A region is four canonical coordinates: left, bottom, right, top. */
typedef struct {
    int (*getPropertySet)(Handle effect, Handle *properties);
    int (*getParamSet)(Handle effect, Handle *parameter_set);
    int (*clipDefine)(Handle effect, const char *name, Handle *properties);
    int (*clipGetHandle)(Handle effect, const char *name, Handle *clip, Handle *properties);
    Unused clipGetPropertySet;
    int (*clipGetImage)(Handle clip, double time, const double *region, Handle *image);
    int (*clipReleaseImage)(Handle image);
    int (*clipGetRegionOfDefinition)(Handle clip, double time, double *region);
    int (*abort)(Handle effect);
} ImageEffectSuite;

typedef struct {
    int (*paramDefine)(Handle set, const char *type, const char *name, Handle *properties);
    int (*paramGetHandle)(Handle set, const char *name, Handle *parameter, Handle *properties);
    Unused paramSetGetPropertySet, paramGetPropertySet;
    int (*paramGetValue)(Handle parameter, ...); /* forbidden in render actions */
    int (*paramGetValueAtTime)(Handle parameter, double time, ...);
    Unused paramGetDerivative, paramGetIntegral;
    int (*paramSetValue)(Handle parameter, ...);
    Unused paramSetValueAtTime, paramGetNumKeys, paramGetKeyTime, paramGetKeyIndex;
    Unused paramDeleteKey, paramDeleteAllKeys, paramCopy;
    int (*paramEditBegin)(Handle set, const char *label);
    int (*paramEditEnd)(Handle set);
} ParameterSuite;

/* Version 1 has only the first function. */
typedef struct {
    int (*message)(Handle, const char *type, const char *id, const char *format, ...);
    int (*setPersistentMessage)(Handle, const char *type, const char *id, const char *format, ...);
    int (*clearPersistentMessage)(Handle effect);
} MessageSuite;

typedef struct {
    int (*progressStart)(Handle effect, const char *label);
    int (*progressUpdate)(Handle effect, double fraction);
    int (*progressEnd)(Handle effect);
} ProgressSuite;

typedef struct {
    Unused getTime;
    int (*gotoTime)(Handle effect, double time);
} TimeLineSuite;

typedef struct {
    Unused interactSwapBuffers;
    int (*interactRedraw)(Handle interact);
    int (*interactGetPropertySet)(Handle interact, Handle *properties);
} InteractSuite;

typedef struct {
    Unused getColour;
    int (*setColour)(Handle context, const float *rgba);
    int (*setLineWidth)(Handle context, float width);
    Unused setLineStipple;
    int (*draw)(Handle context, int primitive, const double *xy, int point_count);
} DrawSuite;
