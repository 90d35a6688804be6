/* The verbs of IBVERBS_1.15 to 1.18. This needs the header of rdma-core 65. */
#include "rig.h"

enum { LEN = 3 * 4096 };

static struct ibv_cq *cq;
static struct ibv_qp *qp;

/* Writes through the region at `remote`, expects the bytes at `local`, and ends the region. */
static void reaches(struct ibv_mr *region, void *remote, char *local)
{
	memory.words[0]++;
	write_to(qp, 1, remote, region->rkey);
	COMPLETES(cq, 1, SUCCESS);
	OK(memcmp(local, memory.out, 8));
	OK(ibv_dereg_mr(region));
}

static void regions(void)
{
	struct ibv_mr_init_attr attr = {
		.length = 64, .access = RIGHTS, .addr = memory.in, .comp_mask = IBV_REG_MR_MASK_ADDR,
		.iova = 0x10000 + (uintptr_t)memory.in % 4096,
	};
	reaches(MADE(ibv_reg_mr_ex(pd, &attr)), memory.in, memory.in);
	attr.comp_mask |= IBV_REG_MR_MASK_IOVA;
	reaches(MADE(ibv_reg_mr_ex(pd, &attr)), (void *)attr.iova, memory.in);

	const struct { uint64_t mask; int reason; } refusals[] = {
		{ 0, EINVAL },
		{ IBV_REG_MR_MASK_FD, EINVAL },
		{ IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD_OFFSET, EINVAL },
		{ IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET, EINVAL },
		{ IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA, EOPNOTSUPP },
		{ IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_DMAH, EOPNOTSUPP },
		{ IBV_REG_MR_MASK_ADDR | 1ul << 40, EOPNOTSUPP },
	};
	for (size_t i = 0; i < sizeof(refusals) / sizeof(*refusals); i++) {
		attr.comp_mask = refusals[i].mask;
		NOT_MADE(ibv_reg_mr_ex(pd, &attr), refusals[i].reason);
	}
}

static void buffers(void)
{
	struct ibv_buf *buffer;
	char *bytes = MADE(ibv_alloc_buf(pd, LEN, &buffer)), *last = bytes + LEN - 8;
	EQUAL((uintptr_t)bytes % 4096, 0);
	reaches(MADE(ibv_reg_buf_mr(pd, buffer, bytes, LEN, RIGHTS)), last, last);

	struct ibv_mr_init_attr attr = {
		.length = 8, .access = RIGHTS, .addr = last, .buf = buffer,
		.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF,
	};
	reaches(MADE(ibv_reg_mr_ex(pd, &attr)), last, last);
	attr.length++;
	NOT_MADE(ibv_reg_mr_ex(pd, &attr), EINVAL);

	struct ibv_pd *other = MADE(ibv_alloc_pd(context));
	NOT_MADE(ibv_reg_buf_mr(other, buffer, bytes, LEN, RIGHTS), EINVAL);
	NOT_MADE(ibv_reg_buf_mr(pd, buffer, bytes - 1, 8, RIGHTS), EINVAL);
	NOT_MADE(ibv_reg_buf_mr(pd, buffer, last, SIZE_MAX, RIGHTS), EINVAL);
	MINUS_ONE(ibv_export_buf_dmabuf_fd(buffer), ENODATA);
	ibv_free_buf(buffer);

	NOT_MADE(ibv_alloc_buf(pd, 0, &buffer), EINVAL);
	NOT_MADE(ibv_alloc_buf(pd, SIZE_MAX, &buffer), ENOMEM);
	NOT_MADE(ibv_alloc_buf(pd, 1ul << 60, &buffer), ENOMEM);
}

static void speed(void)
{
	struct ibv_port_attr port;
	uint64_t speed;
	/* Four lanes of EDR. */
	OK(ibv_query_port(context, 1, &port));
	CHECK(port.active_width == 2 && port.active_speed == 32);
	OK(ibv_query_port_speed(context, 1, &speed));
	EQUAL(speed, 1000);
	EQUAL(ibv_query_port_speed(context, 2, &speed), EINVAL);
	EQUAL(ibv_query_port_speed(context, 257, &speed), EINVAL);
}

static void unsupported(void)
{
	struct ibv_comp_cntr_caps caps;
	EQUAL(ibv_query_comp_cntr_caps(context, &caps), EOPNOTSUPP);
	NOT_MADE(ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){}), EOPNOTSUPP);
	NOT_MADE(ibv_alloc_dmah(context, &(struct ibv_dmah_init_attr){}), EOPNOTSUPP);

	struct ibv_qp_init_attr_ex init = describe(IBV_QPT_RC, cq, cq);
	init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	init.send_ops_flags = IBV_QP_EX_WITH_FLUSH;
	NOT_MADE(ibv_create_qp_ex(context, &init), EOPNOTSUPP);
}

int main(void)
{
	open_device(NULL);
	cq = create_cq();
	qp = looped(describe(IBV_QPT_RC, cq, cq));
	regions();
	buffers();
	speed();
	unsupported();
	puts("passed");
}
