// The clock of ../clock.py, which defines it, for the many runs that a fit makes.

#include <stdint.h>

enum { MAIN, HVX, HMX, DMA, ALL, MOST_THREADS = 256 };
enum { BY_UNIT, BY_SYNC, BY_DDR };

// A moment, and the slice whose end brought it about.
typedef struct { double time; int32_t slice, how; } Event;
typedef struct { int32_t kind, unit, slices, synchronized, first_wait; } Task;
typedef struct { int32_t kind, cause, how; } Slice;

static Event later(Event a, Event b) { return b.time > a.time ? b : a; }

// Replaces the first of some events, which are in order of time, and keeps them so.
static void take_first(Event *events, int count, Event event) {
    int at = 0;
    for (; at + 1 < count && events[at + 1].time <= event.time; at++) events[at] = events[at + 1];
    events[at] = event;
}

// Runs `count` tasks, which are in issue order and have one more after them, and returns their end.
// Tasks of one kind take the same `cycles`, and hold DDR for the same time. The critical path is
// added to `path`: for each kind its whole slices, then its uses of DDR alone; last, the syncs.
double qc_replay(const Task *tasks, int32_t count, const int32_t *waits, int32_t threads,
                 int32_t kinds, const double *cycles, const double *ddr_cycles, double sync,
                 Event *ends, Slice *slices, double *path) {
    Event idle[ALL][MOST_THREADS], ddr = {0, -1, BY_DDR}, last = {0, -1, BY_UNIT};
    const int widths[ALL] = {1, threads, 1, 1};
    for (int unit = 0; unit < ALL; unit++)
        for (int thread = 0; thread < widths[unit]; thread++) idle[unit][thread] = last;
    int32_t made = 0;
    for (int32_t index = 0; index < count; index++) {
        const Task task = tasks[index];
        Event ready = {0, -1, BY_UNIT}, end = ready;
        for (int32_t at = task.first_wait; at < tasks[index + 1].first_wait; at++)
            ready = later(ready, (Event){ends[waits[at]].time + sync, ends[waits[at]].slice, BY_SYNC});
        if (ddr_cycles[task.kind] > 0) ready = later(ready, ddr);
        if (task.unit == ALL)
            for (int unit = 0; unit < DMA; unit++) ready = later(ready, idle[unit][widths[unit] - 1]);
        else if (task.synchronized)
            ready = later(ready, idle[task.unit][task.slices - 1]);
        for (int slice = 0; slice < (task.unit == ALL ? 1 : task.slices); slice++) {
            const Event start = task.unit == ALL ? ready : later(ready, idle[task.unit][0]);
            if (!slice && ddr_cycles[task.kind] > 0)
                ddr = (Event){start.time + ddr_cycles[task.kind], made, BY_DDR};
            end = (Event){start.time + cycles[task.kind], made, BY_UNIT};
            slices[made++] = (Slice){task.kind, start.slice, start.how};
            if (task.unit != ALL) take_first(idle[task.unit], widths[task.unit], end);
        }
        if (task.unit == ALL)
            for (int unit = 0; unit < DMA; unit++)
                for (int thread = 0; thread < widths[unit]; thread++) idle[unit][thread] = end;
        last = later(last, ends[index] = end);
    }
    for (int32_t at = last.slice, how = BY_UNIT; at >= 0; how = slices[at].how, at = slices[at].cause) {
        path[(how == BY_DDR ? kinds : 0) + slices[at].kind] += 1;
        path[2 * kinds] += how == BY_SYNC;
    }
    return last.time;
}
