/* Stands in for libnvidia-ml.so.1, so that tests go through the real bindings and their structures.
   nvmlInit reads the board from FAKE_NVML: the six numbers below, then for each pair of GPUs the
   count of direct NVLinks and the level of their common PCIe ancestor. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, BAD_ARGUMENT = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NO_DRIVER = 9, LOST = 15 };
enum { NORMAL, SPARSE, OLD, HUNG };
static int count, hidden, switch_links, lost, mig, mood, direct[16][16], ancestor[16][16];
int fake_open;

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char name[32]; } Pci;
typedef struct { uint32_t id, scope; int64_t time, latency; int type, status; uint64_t value; } Field;
typedef intptr_t Handle;

#define GPU (int)(handle - 1)
#define REQUIRED if (lost >> GPU & 1) return LOST
#define OPTIONAL REQUIRED; if (mood == SPARSE) return UNSUPPORTED

int nvmlInitWithFlags(unsigned flags) {
    char *text = getenv("FAKE_NVML");
    if (!text) return NO_DRIVER;
    int *settings[] = {&count, &hidden, &switch_links, &lost, &mig, &mood};
    for (int i = 0; i < 6; i++) *settings[i] = strtol(text, &text, 10);
    for (int i = 0; i < count * count; i++) {
        direct[i / count][i % count] = strtol(text, &text, 10);
        ancestor[i / count][i % count] = strtol(text, &text, 10);
    }
    if (mood == HUNG) {
        puts("hung");
        fflush(stdout);
        for (;;) pause();
    }
    fake_open++;
    return OK;
}
int nvmlShutdown(void) { fake_open--; return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "550.144.03"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = 12040; return OK; }
int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    OPTIONAL; *major = 7, *minor = 0; return OK;
}
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count - hidden; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) { *out = index + 1; return OK; }
int nvmlDeviceGetUUID(Handle handle, char *out, unsigned size) {
    REQUIRED; snprintf(out, size, "GPU-%08x-aaaa", GPU); return OK;
}
int nvmlDeviceGetName(Handle handle, char *out, unsigned size) {
    REQUIRED; snprintf(out, size, mood == SPARSE ? "\xf8\x95" : "Tesla V100-SXM2-16GB"); return OK;
}
int nvmlDeviceGetMemoryInfo(Handle handle, uint64_t *out) {
    OPTIONAL;
    if (mig >> GPU & 1) return NO_PERMISSION;
    out[0] = 16ull << 30, out[1] = 15ull << 30, out[2] = 1ull << 30;
    return OK;
}
int nvmlDeviceGetMigMode(Handle handle, unsigned *now, unsigned *pending) {
    OPTIONAL; *now = mig >> GPU & 1, *pending = 1; return OK;
}
static int socket_of(int gpu) { return 2 * gpu >= count; }
int nvmlDeviceGetCpuAffinity(Handle handle, unsigned words, uint64_t *out) {
    OPTIONAL;
    for (int core = 0; core < 80; core++)
        if (core / 20 % 2 == socket_of(GPU)) out[core / 64] |= 1ull << core % 64;
    return OK;
}
int nvmlDeviceGetMemoryAffinity(Handle handle, unsigned words, uint64_t *out, unsigned scope) {
    OPTIONAL; out[0] = 1 << socket_of(GPU); return OK;
}
static int place(int gpu, Pci *out) { out->domain = gpu / 4, out->bus = 6 + gpu % 4; return OK; }
int nvmlDeviceGetPciInfo_v3(Handle handle, Pci *out) { OPTIONAL; return place(GPU, out); }
int nvmlDeviceGetMaxPcieLinkGeneration(Handle handle, unsigned *out) { OPTIONAL; *out = 3; return OK; }
int nvmlDeviceGetMaxPcieLinkWidth(Handle handle, unsigned *out) {
    OPTIONAL; *out = GPU == 1 ? 8 : 16; return OK;
}
int nvmlDeviceGetTopologyCommonAncestor(Handle handle, Handle other, unsigned *out) {
    OPTIONAL; *out = ancestor[GPU][other - 1]; return OK;
}

/* Link 0 is always down. */
enum { SWITCH = -1, DOWN = -2 };
static int far_end(int gpu, int link) {
    if (--link < 0) return DOWN;
    if ((link -= switch_links) < 0) return SWITCH;
    for (int peer = 0; peer < count; peer++)
        if ((link -= direct[gpu][peer]) < 0) return peer;
    return DOWN;
}
int nvmlDeviceGetNvLinkState(Handle handle, unsigned link, unsigned *out) {
    OPTIONAL;
    *out = far_end(GPU, link) != DOWN;
    return *out || !link ? OK : BAD_ARGUMENT;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(Handle handle, unsigned link, unsigned *out) {
    if (mood == OLD) return UNSUPPORTED;
    *out = far_end(GPU, link) == SWITCH ? 2 : 0;
    return OK;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle handle, unsigned link, Pci *out) {
    int peer = far_end(GPU, link);
    return place(peer < 0 ? 400 : peer, out);
}
int nvmlDeviceGetFieldValues(Handle handle, int length, Field *fields) {
    OPTIONAL;
    for (Field *field = fields; field < fields + length; field++) {
        field->type = 1, field->status = OK;
        if (field->id == (mood == OLD ? 90 : 164)) field->value = 25781;
        else if (field->id == 147 && mood == OLD) field->value = switch_links;
        else field->status = UNSUPPORTED, field->value = 7;
    }
    return OK;
}
