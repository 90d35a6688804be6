/* The ibv_wr_* verbs. */
#include "rig.h"

enum {
	MESSAGES = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	EVERYTHING = (IBV_QP_EX_WITH_TSO - 1) | IBV_QP_EX_WITH_ATOMIC_WRITE,
};

static struct ibv_cq *sends, *receives;
static struct ibv_qp *qp;
static struct ibv_qp_ex *ex;

static struct ibv_qp *create(enum ibv_qp_type type, uint64_t operations)
{
	struct ibv_qp_init_attr_ex init = describe(type, sends, receives);

	init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	init.send_ops_flags = operations;
	return ibv_create_qp_ex(context, &init);
}

static void use(enum ibv_qp_type type, uint64_t operations)
{
	qp = MADE(create(type, operations));
	ex = MADE(ibv_qp_to_qp_ex(qp));
	ex->wr_flags = IBV_SEND_SIGNALED;
}

/* Posts a batch of one, and returns its completion. */
#define ALONE(...) ({ \
	ibv_wr_start(ex); \
	ex->wr_id = __LINE__; \
	__VA_ARGS__; \
	OK(ibv_wr_complete(ex)); \
	COMPLETES(sends, __LINE__, SUCCESS); \
})

static void with_bytes(void *start, uint32_t length)
{
	ibv_wr_set_sge(ex, mr->lkey, (uintptr_t)start, length);
}

static void add_write(uint64_t id)
{
	ex->wr_id = id;
	ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory.in);
	with_bytes(memory.out, 8);
}

/* A queue runs in order, so what had been published would come before the marker. */
static void nothing_was_published(void)
{
	ALONE(ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory.in), ibv_wr_set_sge_list(ex, 0, NULL));
	EQUAL(memory.in[0], 0);
}

static void a_batch_is_all_or_nothing(void)
{
	struct ibv_sge too_many[3] = { 0 };

	strcpy(memory.out, "written");
	ibv_wr_start(ex);
	add_write(1);
	ibv_wr_abort(ex);
	nothing_was_published();

	for (int flaw = 0; flaw < 3; flaw++) {
		ibv_wr_start(ex);
		add_write(2);
		ibv_wr_send(ex);
		if (flaw)
			ibv_wr_set_inline_data(ex, &memory, flaw == 1 ? 1000 : sizeof(memory));
		else
			ibv_wr_set_sge_list(ex, 3, too_many);
		add_write(3);
		EQUAL(ibv_wr_complete(ex), EINVAL);
		nothing_was_published();
	}

	ibv_wr_start(ex);
	/* More than any slack that was granted. */
	for (int id = 0; id <= 4 * DEPTH; id++)
		add_write(id);
	EQUAL(ibv_wr_complete(ex), ENOMEM);
	nothing_was_published();

	ibv_wr_start(ex);
	OK(ibv_wr_complete(ex));
	ibv_wr_start(ex);
	for (int id = 0; id < DEPTH; id++)
		add_write(id);
	OK(ibv_wr_complete(ex));
	for (int id = 0; id < DEPTH; id++)
		COMPLETES(sends, id, SUCCESS);
	OK(strcmp(memory.in, "written"));
}

static void data_is_taken_by_the_setter(void)
{
	char word[] = "first", head[] = "sec", tail[] = "ond";
	struct ibv_data_buf pieces[] = { { head, 3 }, { tail, 4 } };
	struct ibv_sge list[] = {
		{ (uintptr_t)memory.out + 4, 3, mr->lkey }, { (uintptr_t)memory.out, 4, mr->lkey },
	};

	ibv_wr_start(ex);
	ex->wr_flags = 0;
	ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory.in);
	ibv_wr_set_inline_data(ex, word, sizeof(word));
	ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory.in + 6);
	ibv_wr_set_inline_data_list(ex, 2, pieces);
	ex->wr_id = 4, ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory.in + 13);
	ibv_wr_set_sge_list(ex, 2, list);
	word[0] = head[0] = tail[0] = list[0].length = pieces[0].length = 0;
	OK(ibv_wr_complete(ex));
	COMPLETES(sends, 4, SUCCESS);
	OK(memcmp(memory.in, "first\0second\0tenwrit", 20));
}

static void every_operation_works(void)
{
	uint64_t *old = memory.words, *word = memory.words + 300, value = 40;
	uintptr_t there = (uintptr_t)word;

	EQUAL(ALONE(ibv_wr_atomic_write(ex, mr->rkey, there, &value)).opcode, IBV_WC_ATOMIC_WRITE);
	ALONE(ibv_wr_atomic_fetch_add(ex, mr->rkey, there, 2), with_bytes(old, 8));
	CHECK(*old == 40 && *word == 42);
	ALONE(ibv_wr_atomic_cmp_swp(ex, mr->rkey, there, 42, 7), with_bytes(old, 8));
	CHECK(*old == 42 && *word == 7);
	ALONE(ibv_wr_rdma_read(ex, mr->rkey, there), with_bytes(old, 8));
	EQUAL(*old, 7);

	for (int id = 0; id < 3; id++)
		receive(qp, id);
	ALONE(ibv_wr_send(ex), with_bytes(old, 5));
	EQUAL(COMPLETES(receives, 0, SUCCESS).byte_len, 5);
	ALONE(ibv_wr_send_imm(ex, 11), with_bytes(old, 5));
	EQUAL(COMPLETES(receives, 1, SUCCESS).imm_data, 11);
	ALONE(ibv_wr_rdma_write_imm(ex, mr->rkey, there, 12), with_bytes(old, 5));
	EQUAL(COMPLETES(receives, 2, SUCCESS).imm_data, 12);
}

static void windows_are_bound_and_invalidated(void)
{
	struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	struct ibv_mw_bind_info range = { mr, (uintptr_t)memory.in, 8, IBV_ACCESS_REMOTE_WRITE };
	uint32_t first = ibv_inc_rkey(mw->rkey), second = ibv_inc_rkey(first);

	EQUAL(ALONE(ibv_wr_bind_mw(ex, mw, first, &range)).opcode, IBV_WC_BIND_MW);
	write_to(qp, 5, memory.in, first);
	COMPLETES(sends, 5, SUCCESS);
	receive(qp, 6);
	ALONE(ibv_wr_send_inv(ex, first), with_bytes(memory.out, 1));
	EQUAL(COMPLETES(receives, 6, SUCCESS).invalidated_rkey, first);

	ALONE(ibv_wr_bind_mw(ex, mw, second, &range));
	EQUAL(ALONE(ibv_wr_local_inv(ex, second)).opcode, IBV_WC_LOCAL_INV);
	write_to(qp, 7, memory.in, second);
	COMPLETES(sends, 7, REM_ACCESS_ERR);
	OK(ibv_dealloc_mw(mw));
}

static void datagrams_need_an_address(void)
{
	struct ibv_ah *ah = MADE(ibv_create_ah(pd, &here));

	use(IBV_QPT_UD, MESSAGES);
	join(qp, qp);
	receive(qp, 8);
	ibv_wr_start(ex);
	ibv_wr_send(ex);
	EQUAL(ibv_wr_complete(ex), EINVAL);
	ALONE(ibv_wr_send(ex), ibv_wr_set_ud_addr(ex, ah, qp->qp_num, QKEY),
	      ibv_wr_set_inline_data(ex, "datagram", 9));
	EQUAL(COMPLETES(receives, 8, SUCCESS).byte_len, GRH + 9);
	OK(strcmp(memory.in + GRH, "datagram"));
	OK(ibv_destroy_ah(ah));
}

static void xrc_reaches_a_shared_queue(void)
{
	struct ibv_xrcd_init_attr domain = {
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT
	};
	struct ibv_xrcd *xrcd = MADE(ibv_open_xrcd(context, &domain));
	struct ibv_srq_init_attr_ex queue = {
		.attr = { DEPTH, 1, 0 }, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = xrcd, .cq = receives,
		.comp_mask = IBV_SRQ_INIT_ATTR_TM - 1,
	};
	struct ibv_srq *srq = MADE(ibv_create_srq_ex(context, &queue));
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd,
	};
	struct ibv_qp *target = MADE(ibv_create_qp_ex(context, &init));
	struct ibv_sge sge = { (uintptr_t)memory.in, 8, mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = 9, .sg_list = &sge, .num_sge = 1 }, *bad;
	uint32_t number;

	use(IBV_QPT_XRC_SEND, MESSAGES);
	join(qp, target);
	join(target, qp);
	struct ibv_qp_open_attr again = {
		IBV_QP_OPEN_ATTR_RESERVED - 1, target->qp_num, xrcd, &again, IBV_QPT_XRC_RECV
	};
	struct ibv_qp *opened = MADE(ibv_open_qp(context, &again));
	CHECK(opened->qp_num == target->qp_num && opened->qp_context == &again);
	OK(ibv_destroy_qp(target));

	OK(ibv_get_srq_num(srq, &number));
	OK(ibv_post_srq_recv(srq, &wr, &bad));
	ALONE(ibv_wr_send(ex), ibv_wr_set_xrc_srqn(ex, number), ibv_wr_set_inline_data(ex, "xrc", 4));
	COMPLETES(receives, 9, SUCCESS);
	OK(strcmp(memory.in, "xrc"));
	EQUAL(ibv_close_xrcd(xrcd), EBUSY);
	OK(ibv_destroy_qp(opened));
	OK(ibv_destroy_srq(srq));
	OK(ibv_close_xrcd(xrcd));
}

/* UCX's flush succeeds. A read that differs from it in any way fails as it should. */
static void a_flush_without_a_key_is_an_empty_read(void)
{
	const struct { uint64_t address; uint32_t rkey, length; enum ibv_wc_status status; } reads[] = {
		{ 0, 0xff, 8, IBV_WC_SUCCESS },
		{ 8, 0xff, 8, IBV_WC_REM_ACCESS_ERR },
		{ 0, 0xfe, 8, IBV_WC_REM_ACCESS_ERR },
		{ 0, 0xff, 16, IBV_WC_REM_ACCESS_ERR },
	};
	for (size_t i = 0; i < sizeof(reads) / sizeof(*reads); i++) {
		struct ibv_cq *cq = create_cq();
		struct ibv_qp *reader = MADE(create(IBV_QPT_RC, 0));
		struct ibv_sge sge = { (uintptr_t)memory.in, reads[i].length, mr->lkey };
		struct ibv_send_wr *bad, wr = {
			.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
			.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { reads[i].address, reads[i].rkey },
		};

		/* The queue pair is not ready, and the refusal must name the program's own request. */
		CHECK(ibv_post_send(reader, &wr, &bad) && bad == &wr);
		OK(ibv_post_send(looped(describe(IBV_QPT_RC, cq, cq)), &wr, &bad));
		EQUAL(next_completion(cq).status, reads[i].status);
	}
}

int main(void)
{
	open_device(NULL);
	sends = create_cq(), receives = create_cq();
	NOT_MADE(create(IBV_QPT_UD, IBV_QP_EX_WITH_RDMA_WRITE), EOPNOTSUPP);
	NOT_MADE(create(IBV_QPT_UD, IBV_QP_EX_WITH_TSO), EOPNOTSUPP);
	CHECK(!ibv_qp_to_qp_ex(looped(describe(IBV_QPT_RC, sends, receives))));

	use(IBV_QPT_RC, EVERYTHING);
	join(qp, qp);
	a_batch_is_all_or_nothing();
	data_is_taken_by_the_setter();
	every_operation_works();
	windows_are_bound_and_invalidated();
	datagrams_need_an_address();
	xrc_reaches_a_shared_queue();
	a_flush_without_a_key_is_an_empty_read();
	puts("passed");
}
