/* Verbs for a C unikernel. Link with libverbring.a, and define the six hooks below. Neither needs a
   C library. The verbs and their structures are those of libibverbs, whose manual pages apply. */
#ifndef VERBRING_H
#define VERBRING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The hooks. Any thread that calls a verb may call them. */

/* Returns memory, or NULL. With an alignment of 4096 it must be physically contiguous and lie below
   16 TiB. Such requests are one of 1 MiB, some of up to 64 KiB, and a ring for each queue: 256 bytes,
   plus a power of two that holds the queue's depth times its largest request. A verb fails without
   these. Without any other memory the library aborts. */
void *verbring_allocate(size_t length, size_t alignment);
void verbring_free(void *start, size_t length);

/* Stores where `start` lies in physical memory, and returns how many of the `length` bytes are known
   to be contiguous from there, such as the rest of its page, or 0 if it is not mapped. Registered and
   allocated memory must stay put. */
size_t verbring_translate(const void *start, size_t length, uint64_t *physical);

/* Lets other threads run, also those of lower priority: one may hold a lock that this one needs.
   With `for_interrupt` it may sleep, but only if the device's interrupt has not come since this
   thread last returned from here. */
void verbring_wait(bool for_interrupt);

/* The calling thread's errno. The numbers are Linux's. */
int *verbring_errno(void);

/* Reports a fault in the library, and does not return. */
void verbring_abort(const char *reason);

/* Optional, before the first verb. `first_port` is where the VMM has put the extension ports, or 0
   for 0x6a0. `interrupt` is the VMM's number for the interrupt that announces events, or -1 for none. */
void verbring_configure(uint16_t first_port, int interrupt);

/* HermitCore's programs translate the addresses that they give to peers. Memory is now registered
   under the program's own addresses, so there is nothing to do. */
static inline uint8_t *guest_to_host(size_t address)
{
	return (uint8_t *)address;
}

#include "verbring/constants.h"
#include "verbring/structures.h"
#include "verbring/verbs.h"

#ifdef __cplusplus
}
#endif

#endif
