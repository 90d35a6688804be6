/* Sends from every kind of memory that a program has. */
#include "../../programs/api/rig.h"
#include <sys/mman.h>

static const char constant[64] = "constant";

static void send_from(struct ibv_qp *qp, const char *bytes)
{
	struct ibv_mr *region = MADE(ibv_reg_mr(pd, (void *)bytes, 64, 0));
	struct ibv_sge sge = { (uintptr_t)bytes, 64, region->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	receive(qp, 1);
	OK(ibv_post_send(qp, &wr, &bad));
	COMPLETES(qp->recv_cq, 1, SUCCESS);
	OK(memcmp(memory.in, bytes, 64));
	OK(ibv_dereg_mr(region));
}

int main(void)
{
	char on_stack[64] = "stack";
	char *shared = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	open_device(NULL);
	struct ibv_cq *cq = create_cq();
	struct ibv_qp *qp = looped(describe(IBV_QPT_RC, cq, cq));
	send_from(qp, constant);
	send_from(qp, on_stack);
	send_from(qp, strcpy(calloc(1, 1 << 20), "heap"));
	/* Half in a shared mapping, and half in a private one. */
	mmap(shared + 4096, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	send_from(qp, memset(shared + 4096 - 32, 7, 64));
	puts("passed");
}
