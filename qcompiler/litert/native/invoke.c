// A delegate kernel's `invoke` that runs bound programs with no word to Python, whose code and data
// LiteRT's own nodes have pushed out of the caches by then. `__init__.py` fills in the structs.
#include <stdint.h>

// As far as `structs.py` has them.
struct context {
    void *tensors_size, *get_execution_plan;
    const uint8_t *tensors;
};

struct node {
    void *inputs, *outputs, *intermediates, *temporaries;
    const struct shortcut *user_data;
};

// It is where LiteRT has put a tensor now, or else at a fixed address.
struct edge {
    int64_t field; // The offset of that tensor's `data` in the context's tensors.
    uint8_t *address;
};

struct partition {
    uint32_t (*run)(const void *program, uint8_t *const *addresses, int64_t threads);
    const void *program;
    const struct edge *edges;
    int64_t edge_count;
};

// What holds for one run. With no threads, Python must see every partition.
struct gate {
    int64_t threads, generation;
};

struct shortcut {
    int (*in_python)(struct context *, struct node *);
    const struct gate *gate;
    int64_t generation;
    const struct partition *partitions;
    int64_t count;
};

static int run(const struct context *context, const struct partition *p, int64_t threads) {
    uint8_t *addresses[p->edge_count + 1];
    for (int64_t at = 0; at < p->edge_count; at++) {
        struct edge edge = p->edges[at];
        addresses[at] = edge.address ? edge.address : *(uint8_t **)(context->tensors + edge.field);
        if (!addresses[at]) return 0;
    }
    return !p->run(p->program, addresses, threads);
}

// If anything fails, Python does it all again, and says why.
int qc_invoke(struct context *context, struct node *node) {
    const struct shortcut *s = node->user_data;
    int is_sound = s->count && s->gate->threads && s->generation == s->gate->generation;
    for (int64_t at = 0; is_sound && at < s->count; at++)
        is_sound = run(context, &s->partitions[at], s->gate->threads);
    return is_sound ? 0 : s->in_python(context, node);
}
