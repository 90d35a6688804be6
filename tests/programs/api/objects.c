/* The fields that programs read from objects, and polling through an extended queue. */
#include "rig.h"

static void a_queue_pair_shows_its_state(void)
{
	struct ibv_cq *cq = create_cq();
	struct ibv_qp_init_attr found, init = {
		.qp_context = &init, .send_cq = cq, .recv_cq = cq, .cap = { 3, 0, 1, 0, 0 },
		.qp_type = IBV_QPT_RC, .sq_sig_all = 1,
	};
	struct ibv_qp *qp = MADE(ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS };

	CHECK(qp->context == context && qp->pd == pd && qp->qp_context == &init && !qp->srq);
	CHECK(qp->send_cq == cq && qp->recv_cq == cq && qp->qp_type == IBV_QPT_RC);
	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE), EINVAL);
	EQUAL(qp->state, IBV_QPS_RESET);
	join(qp, qp);
	write_to(qp, 1, memory.in, ~mr->rkey);
	COMPLETES(cq, 1, REM_ACCESS_ERR);
	OK(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &found));
	CHECK(attr.qp_state == IBV_QPS_ERR && qp->state == IBV_QPS_ERR);
	CHECK(found.qp_context == &init && found.send_cq == cq && found.sq_sig_all);
	OK(memcmp(&found.cap, &init.cap, sizeof(init.cap)));
	OK(memcmp(&attr.cap, &init.cap, sizeof(init.cap)));
}

static void a_completion_queue_shows_its_size(void)
{
	struct ibv_cq *cq = create_cq();
	struct ibv_qp *qp = looped(describe(IBV_QPT_RC, cq, cq));

	CHECK(cq->context == context && cq->cqe >= 4 * DEPTH);
	for (int id = 0; id < DEPTH; id++)
		write_to(qp, id, memory.in, mr->rkey);
	OK(ibv_resize_cq(cq, 1000));
	int size = cq->cqe;
	EQUAL(ibv_resize_cq(cq, -1), EINVAL);
	CHECK(size >= 1000 && cq->cqe == size);
	for (int id = 0; id < DEPTH; id++)
		COMPLETES(cq, id, SUCCESS);
}

/* The adapter looks twice before it drops a datagram for want of a receive. */
static void shrinking_counts_sends_that_found_no_receive(void)
{
	struct ibv_cq *cq = create_cq();
	struct ibv_qp *qp = looped(describe(IBV_QPT_UD, cq, cq));
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { ibv_create_ah(pd, &here), qp->qp_num, QKEY },
	};

	for (int round = 0; round < 100; round++) {
		for (int count = 0; count < DEPTH; count++)
			OK(ibv_post_send(qp, &wr, &bad));
		EQUAL(ibv_resize_cq(cq, DEPTH - 1), EINVAL);
		for (int count = 0; count < DEPTH; count++)
			COMPLETES(cq, 0, SUCCESS);
	}
}

static void a_window_shows_its_key(void)
{
	struct ibv_cq *cq = create_cq();
	struct ibv_qp *qp = looped(describe(IBV_QPT_RC, cq, cq));
	struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		2, IBV_SEND_SIGNALED, { mr, (uintptr_t)memory.in, 8, IBV_ACCESS_REMOTE_WRITE }
	};
	uint32_t old = 0;

	CHECK(mw->context == context && mw->pd == pd && mw->type == IBV_MW_TYPE_1);
	for (int round = 0; round < 2; round++) {
		old = mw->rkey;
		OK(ibv_bind_mw(qp, mw, &bind));
		EQUAL(mw->rkey, ibv_inc_rkey(old));
		write_to(qp, 3, memory.in, mw->rkey);
		COMPLETES(cq, 2, SUCCESS);
		COMPLETES(cq, 3, SUCCESS);
	}
	write_to(qp, 4, memory.in, old);
	COMPLETES(cq, 4, REM_ACCESS_ERR);
	EQUAL(ibv_dereg_mr(mr), EBUSY);
	OK(ibv_dealloc_mw(mw));
}

static void a_region_follows_its_changes(void)
{
	char first[64], second[32] = "";
	struct ibv_cq *cq = create_cq();
	struct ibv_qp *qp = looped(describe(IBV_QPT_RC, cq, cq));
	struct ibv_pd *other = MADE(ibv_alloc_pd(context));
	struct ibv_mr *region = MADE(ibv_reg_mr(other, memset(first, 0, 64), 64, 0));

	CHECK(region->context == context && region->pd == other);
	CHECK(region->addr == first && region->length == 64);
	OK(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, RIGHTS));
	OK(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0));
	CHECK(region->pd == pd && region->addr == first);
	OK(ibv_dealloc_pd(other));
	OK(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, 32, 0));
	MINUS_ONE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, first, 0, 0), EINVAL);
	MINUS_ONE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			       IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK(region->pd == pd && region->addr == second && region->length == 32);

	strcpy(memory.out, "moved");
	write_to(qp, 5, second, region->rkey);
	COMPLETES(cq, 5, SUCCESS);
	OK(strcmp(second, "moved"));
	OK(ibv_dereg_mr(region));

	char *iova = (char *)0x7000000 + (uintptr_t)first % 4096;
	region = MADE(ibv_reg_mr_iova(pd, first, 64, (uintptr_t)iova, RIGHTS));
	write_to(qp, 6, iova + 8, region->rkey);
	COMPLETES(cq, 6, SUCCESS);
	CHECK(region->addr == first && !strcmp(first + 8, "moved"));
	OK(ibv_dereg_mr(region));
}

static uint64_t now(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	OK(ibv_query_rt_values_ex(context, &values));
	return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

static void check_datagram(struct ibv_cq_ex *cq, struct ibv_qp *qp, uint64_t id)
{
	CHECK(cq->wr_id == id && cq->status == IBV_WC_SUCCESS);
	EQUAL(ibv_wc_read_opcode(cq), IBV_WC_RECV);
	EQUAL(ibv_wc_read_byte_len(cq), GRH);
	EQUAL(ibv_wc_read_imm_data(cq), 100 + id);
	EQUAL(ibv_wc_read_wc_flags(cq), IBV_WC_WITH_IMM);
	EQUAL(ibv_wc_read_qp_num(cq), qp->qp_num);
	EQUAL(ibv_wc_read_src_qp(cq), qp->qp_num);
	EQUAL(ibv_wc_read_slid(cq), here.dlid);
	EQUAL(ibv_wc_read_sl(cq), here.sl);
	EQUAL(ibv_wc_read_vendor_err(cq) + ibv_wc_read_dlid_path_bits(cq), 0);
}

static void an_extended_queue_stamps_its_completions(void)
{
	struct ibv_cq_init_attr_ex init = {
		.cqe = DEPTH, .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
	};
	struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(context, &init));
	struct ibv_qp *qp = looped(describe(IBV_QPT_UD, create_cq(), ibv_cq_ex_to_cq(cq)));
	struct ibv_poll_cq_attr attr = { 0 };
	here.sl = 3;
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_SEND_WITH_IMM, .wr.ud = { ibv_create_ah(pd, &here), qp->qp_num, QKEY },
	};
	uint64_t earlier = now();
	int result;

	EQUAL(ibv_start_poll(cq, &attr), ENOENT);
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 1 }), EINVAL);
	for (int round = 0; round < 2; round++) {
		for (int id = 0; id < 3; id++) {
			receive(qp, id);
			wr.imm_data = 100 + id;
			OK(ibv_post_send(qp, &wr, &bad));
		}
		for (int id = 0; id < 3; id++) {
			while ((result = id ? ibv_next_poll(cq) : ibv_start_poll(cq, &attr)))
				EQUAL(result, ENOENT);
			check_datagram(cq, qp, id);
			uint64_t stamp = ibv_wc_read_completion_ts(cq);
			CHECK(earlier <= stamp && stamp <= now());
			earlier = stamp;
		}
		EQUAL(ibv_next_poll(cq), ENOENT);
		ibv_end_poll(cq);
	}
}

int main(void)
{
	open_device(NULL);
	a_queue_pair_shows_its_state();
	a_completion_queue_shows_its_size();
	shrinking_counts_sends_that_found_no_receive();
	a_window_shows_its_key();
	a_region_follows_its_changes();
	an_extended_queue_stamps_its_completions();
	OK(ibv_close_device(context));
	puts("passed");
}
