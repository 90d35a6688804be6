/* Uses the release of original.c, as a program and a provider would. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

void **ibv_get_device_list(int *count);
const char *ibv_get_device_name(void *device);
void *ibv_open_device(void *device);
void *ibv_alloc_pd(void *context);
void *ibv_create_novelty(void *context);
int ibv_export_novelty_fd(void *novelty);
const char *ibv_novelty_str(int kind);
int ibv_query_novelty(void *context);
const char *ibv_wr_opcode_str(int opcode);
int ibv_cmd_create_novelty(void *context);
int ibv_query_gid_type(void *context, unsigned char port, unsigned index, int *type);
void verbs_register_driver_999(const void *operations);
extern long verbs_novel_count;
extern char verbs_novel_flag;

#define REFUSED(call, result) (errno = 0, assert((call) == (result) && errno == EOPNOTSUPP))

__attribute__((constructor)) static void register_driver(void)
{
	verbs_register_driver_999(NULL);
}

int main(void)
{
	void *device = ibv_get_device_list(NULL)[0], *context = ibv_open_device(device);
	int type = -1;
	assert(context && !strcmp(ibv_get_device_name(device), "soft0"));

	/* Private functions that we have work under any version. */
	assert(ibv_query_gid_type(context, 1, 0, &type) == 0 && type == 0);
	assert(!strcmp(ibv_wr_opcode_str(2), "send"));

	REFUSED(ibv_create_novelty(context), NULL);
	REFUSED(ibv_query_novelty(context), EOPNOTSUPP);
	REFUSED(ibv_cmd_create_novelty(context), EOPNOTSUPP);
	REFUSED(ibv_export_novelty_fd(NULL), -1);
	assert(!strcmp(ibv_novelty_str(0), "unknown"));
	/* A public function with a new version has new arguments. The old one stays. */
	REFUSED(ibv_alloc_pd(context), NULL);
	void *(*old_alloc_pd)(void *) = dlvsym(RTLD_DEFAULT, "ibv_alloc_pd", "IBVERBS_1.1");
	assert(old_alloc_pd && old_alloc_pd(context));

	/* Under its other name it is the same library, and its variables are apart. */
	void *library = dlopen("libibverbs.so", RTLD_NOW);
	assert(library && library == dlopen("libibverbs.so.1", RTLD_NOW));
	assert(dlsym(library, "ibv_alloc_pd") == old_alloc_pd);
	long *count = dlsym(library, "verbs_novel_count");
	char *flag = dlsym(library, "verbs_novel_flag");
	assert(count && flag && !verbs_novel_count && !verbs_novel_flag);
	*count = -1;
	assert(!*flag);
	puts("passed");
}
