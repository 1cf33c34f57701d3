// The pretend card that both stand-in drivers share: a trace, memory that is only address space, and collectives.
#pragma once
#include <cstddef>

extern "C" {
// A line of this rank's trace: a call's name and then its details, or "# " and a remark on a call nearby.
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
void trace_call(const char *name);

int card_count();
size_t card_capacity();
size_t card_free_bytes();
bool card_charge(long bytes);    // false once the card is full
void *card_reserve(size_t size); // addresses, with no charge
void *card_allocate(size_t size);
void card_release(void *block);
void card_copy(void *to, const void *from, size_t size);
void *new_handle();

// Whether STANDIN_FAILS names this call, which then answers with an error.
bool told_to_fail(const char *name);

struct Group { int rank, size; };
struct Collective { const char *name, *type; size_t bytes; int root; };
// Waits for the other ranks. False if one of them made another call at this place in its order.
bool take_part(const Group *group, Collective call, const void *sent, void *received);
}

#define TRACE trace_call(__func__)
#define GIVES_HANDLE(name) int name(void **handle) { TRACE; *handle = new_handle(); return 0; }
