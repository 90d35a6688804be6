/* Registered memory, under a locked-memory limit of 1 MiB. */
#include "../../programs/api/rig.h"

#include <sys/mman.h>

enum { PAGE = 4096 };

static struct ibv_cq *cq;
static struct ibv_qp *qp;

static char *map(void *place, size_t length, int flags, int file)
{
	char *start = mmap(place, length, PROT_READ | PROT_WRITE, flags, file, 0);

	CHECK(start != MAP_FAILED);
	return start;
}

static char *map_private(void *place, size_t length)
{
	return map(place, length, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

static void write_word(void *to, uint32_t rkey, const char *word)
{
	memcpy(memory.out, word, 8);
	write_to(qp, 1, to, rkey);
	COMPLETES(cq, 1, SUCCESS);
}

static void expect_word(void *at, uint32_t rkey, const char *word)
{
	struct ibv_sge sge = { (uintptr_t)memory.in, 8, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
		.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)at, rkey },
	};

	OK(ibv_post_send(qp, &wr, &bad));
	COMPLETES(cq, 0, SUCCESS);
	OK(memcmp(memory.in, word, 8));
}

static void unmapped_pages_stay_with_the_adapter_and_are_not_reused(void)
{
	char *old = map_private(NULL, PAGE), *new;
	struct ibv_mr *region = MADE(ibv_reg_mr(pd, old, PAGE, RIGHTS));

	memcpy(old, "before..", 8);
	OK(munmap(old, PAGE));
	new = map_private(old, PAGE);
	expect_word(old, region->rkey, "before..");
	write_word(old, region->rkey, "after...");
	expect_word(old, region->rkey, "after...");
	EQUAL(new[0], 0);
	OK(ibv_dereg_mr(region));
}

/* In the host the middle page lies far from the other two. */
static void a_buffer_may_span_mappings(void)
{
	char *start = map_private(NULL, 3 * PAGE);
	int file = memfd_create("middle", 0);
	struct ibv_mr *region;

	OK(ftruncate(file, PAGE));
	map(start + PAGE, PAGE, MAP_SHARED | MAP_FIXED, file);
	region = MADE(ibv_reg_mr(pd, start + 100, 2 * PAGE, RIGHTS));
	for (char *edge = start + PAGE - 4; edge < start + 2 * PAGE; edge += PAGE) {
		write_word(edge, region->rkey, "astride.");
		OK(memcmp(edge, "astride.", 8));
	}
	OK(ibv_dereg_mr(region));
}

static void too_much_is_refused_and_leaves_the_rest_usable(void)
{
	char *large = map_private(NULL, 2 << 20);

	for (int attempt = 0; attempt < 2; attempt++)
		NOT_MADE(ibv_reg_mr(pd, large, 2 << 20, RIGHTS), ENOMEM);
	OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, large, 512 << 10, RIGHTS))));
}

int main(void)
{
	open_device(NULL);
	cq = create_cq();
	qp = looped(describe(IBV_QPT_RC, cq, cq));
	unmapped_pages_stay_with_the_adapter_and_are_not_reused();
	a_buffer_may_span_mappings();
	too_much_is_refused_and_leaves_the_rest_usable();
	puts("passed");
}
