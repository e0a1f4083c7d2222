#pragma once

// The memory bandwidth ceiling: the best of many streams that add 1 to every float, in place, on
// huge pages. It has C linkage for bench/step.py.

extern "C" {

struct Ceiling;

[[gnu::visibility("default")]] Ceiling* ceiling_create(int threads);
/// Passes over a buffer far larger than any cache. Returns the bytes read plus written a second.
[[gnu::visibility("default")]] double ceiling_measure(Ceiling* ceiling);
[[gnu::visibility("default")]] void ceiling_destroy(Ceiling* ceiling);
}
