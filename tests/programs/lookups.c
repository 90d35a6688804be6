/* Prints what the library named by the argument answers to the verbs that need no device. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *library;

static void *find(const char *name)
{
	void *function = library ? dlsym(library, name) : NULL;
	if (!function) {
		fprintf(stderr, "%s: %s\n", name, dlerror());
		exit(1);
	}
	return function;
}

static void names(const char *name)
{
	const char *(*lookup)(int) = find(name);
	for (int value = -3; value < 64; value++)
		printf("%s(%d) = %s\n", name, value, lookup(value));
}

/* Prints only where the answer changes. */
static void numbers(const char *name)
{
	int (*lookup)(int) = find(name);
	for (int value = -3; value < 2000000; value++)
		if (value == -3 || lookup(value) != lookup(value - 1))
			printf("%s(%d) = %d\n", name, value, lookup(value));
}

int main(int argc, char **argv)
{
	library = dlopen(argv[argc - 1], RTLD_NOW);
	names("ibv_wc_status_str");
	names("ibv_event_type_str");
	names("ibv_wr_opcode_str");
	names("ibv_node_type_str");
	names("ibv_port_state_str");
	numbers("ibv_rate_to_mult");
	numbers("mult_to_ibv_rate");
	numbers("ibv_rate_to_mbps");
	numbers("mbps_to_ibv_rate");
}
