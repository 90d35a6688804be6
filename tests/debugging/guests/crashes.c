/* Crashes in the way that its argument names. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static int *volatile nowhere;
static char *sparse, *secret, *shared, *registered;
static int zeroed[2048] = { [0 ... 2047] = 1 };

static void null(void)
{
	*nowhere = 1; /* null */
}

/* A test overwrites this name in the file. */
static void a_name_to_replace_with_a_hostile_one(void)
{
	null();
}

static void bad_call(void)
{
	((void (*)(void))nowhere)(); /* bad call */
}

static void failed_assertion(void)
{
	assert(nowhere); /* assert */
}

static void raise_again(int number)
{
	signal(number, SIG_DFL);
	raise(number);
}

/* Open MPI's handler ends like this. */
static void handled(void)
{
	struct sigaction action = { .sa_handler = raise_again, .sa_flags = SA_NODEFER };
	sigaction(SIGSEGV, &action, NULL);
	null();
}

static void in_vdso(void)
{
	clock_gettime(CLOCK_MONOTONIC, (struct timespec *)8);
}

static void overflow(void)
{
	if (!nowhere)
		overflow();
}

static void smashed(void)
{
	memset(__builtin_frame_address(0), 0x41, 256);
	null();
}

/* Its saved frame pointer and its return address both lead back to itself. */
static void circular(void)
{
	void **frame = __builtin_frame_address(0);
	frame[0] = frame;
	frame[1] = &&inside;
	null();
inside:
	null();
}

static void no_stack(void)
{
	__asm__ volatile("mov $-8, %rsp; mov $-8, %rbp; ud2");
}

/* Its unwind table has an expression that jumps to itself. */
static void endless_table(void)
{
	__asm__ volatile(".cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff; ud2");
}

static void circular_libraries(void)
{
	_r_debug.r_map->l_next->l_next = _r_debug.r_map;
	null();
}

static void *verb(const char *name)
{
	return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
}

static void *new_protection_domain(void)
{
	void **devices = ((void **(*)(int *))verb("ibv_get_device_list"))(NULL);
	void *context = ((void *(*)(void *))verb("ibv_open_device"))(devices[0]);
	return ((void *(*)(void *))verb("ibv_alloc_pd"))(context);
}

static void in_verbs(void)
{
	((void *(*)(void *))verb("ibv_get_device_list"))((void *)8);
}

static char *map(size_t len, int flags)
{
	char *start = mmap(NULL, len, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
	assert(start != MAP_FAILED);
	return start;
}

/* Maps much and uses little. */
static void memory(void)
{
	sparse = map(512 * MIB, MAP_PRIVATE);
	for (int block = 0; block < 8; block++)
		sprintf(sparse + block * 64 * MIB, "block %d", block);
	shared = map(256 * MIB, MAP_SHARED);
	strcpy(shared + 100 * MIB, "shared");
	secret = map(4096, MAP_PRIVATE);
	sprintf(secret, "password %d", 6 * 7);
	madvise(secret, 4096, MADV_DONTDUMP);
	registered = strcpy(map(MIB, MAP_PRIVATE), "registered");
	void *(*reg_mr)(void *, void *, size_t, int) = verb("ibv_reg_mr");
	assert(reg_mr(new_protection_domain(), registered, MIB, 1));
	memset(zeroed, 0, sizeof(zeroed));
	null();
}

static void leak(void)
{
	while (dup(2) >= 0)
		;
	null();
}

int main(int, char **argv)
{
#define CASE(name) if (!strcmp(argv[1], #name)) name()
	CASE(null);
	if (!strcmp(argv[1], "hostile"))
		a_name_to_replace_with_a_hostile_one();
	CASE(bad_call);
	CASE(failed_assertion);
	CASE(handled);
	CASE(in_vdso);
	CASE(overflow);
	CASE(smashed);
	CASE(circular);
	CASE(no_stack);
	CASE(endless_table);
	CASE(circular_libraries);
	CASE(in_verbs);
	CASE(memory);
	CASE(leak);
}
