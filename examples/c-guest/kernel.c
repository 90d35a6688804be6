/* All the kernel that the C guest has: an entry point and verbring's hooks, for the memory layout
   of the example VMM. */
#include "kernel.h"

enum { PAGE = 4096, HEAP = 8 << 20, END = 16 << 20 };
enum { TEXT_PORT = 0xe9, EXIT_PORT = 0xf4 };

/* The physical address of the first byte of memory. */
static uint64_t ram_base;

static void out(uint16_t port, uint32_t value)
{
	__asm__ volatile("outl %0, %1" : : "a"(value), "d"(port));
}

void print(const char *text)
{
	while (*text)
		out(TEXT_PORT, (uint8_t)*text++);
}

void *verbring_allocate(size_t length, size_t alignment)
{
	static size_t top = HEAP;
	size_t start = (top + alignment - 1) & -alignment;

	if (start > SCATTERED || length > SCATTERED - start)
		return NULL;
	top = start + length;
	return (void *)start;
}

void verbring_free(void *start, size_t length)
{
	(void)start, (void)length;
}

size_t verbring_translate(const void *start, size_t length, uint64_t *physical)
{
	size_t address = (size_t)start, page = address & -PAGE;
	size_t contiguous = page + PAGE - address;

	if (address >= END)
		return 0;
	*physical = ram_base + address % PAGE + (address < SCATTERED ? page : END - PAGE - (page - SCATTERED));
	return contiguous < length ? contiguous : length;
}

void verbring_wait(bool for_interrupt)
{
	(void)for_interrupt;
}

int *verbring_errno(void)
{
	static int number;

	return &number;
}

void verbring_abort(const char *reason)
{
	print(reason);
	print("\n");
	for (;;)
		out(EXIT_PORT, 1);
}

void _start(uint16_t first_port, int interrupt, uint64_t base)
{
	(void)interrupt;
	ram_base = base;
	verbring_configure(first_port, -1);
	out(EXIT_PORT, main());
}
